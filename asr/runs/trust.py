"""Read a run's config without running the code that it names, unless the user asks for that."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from asr.config import Config
from asr.config.section import Plugin
from asr.criteria.registry import criterion_entry
from asr.data.cache import cache_root
from asr.data.hashing import digest
from asr.models.registry import model_entry
from asr.runs.layout import config_path
from asr.runs.run_folder import RunFolder
from asr.support.errors import InputError
from asr.support.log import log
from asr.system.config import load_config, resolve


def open_config(
    folder: Path,
    given: str | None = None,
    overrides: Sequence[str] = (),
    trust_code: bool = False,
    reads_data: bool = False,
) -> Config:
    """The config that the user gave, which is theirs to trust, or else the folder's."""
    if not folder.is_dir():
        raise InputError(f"The run folder {folder} does not exist. Check --checkpoint_path.")
    if not (given or config_path(folder).exists()):
        raise InputError(f"{folder} has no config.json. Give the run's config with --config.")
    config = load_config(given or config_path(folder), overrides)
    if not (given or trust_code):
        reads_data |= not (folder / "text.json").exists()  # The tokens then come from the corpus.
        config = _without_code(folder, config, load_config(config_path(folder)), reads_data)
    return resolve(config, RunFolder(folder).saved_config())


def remember(folder: Path, config: Config) -> None:
    """Note that this user has read the data in this way, for this folder."""
    if _data_code(config) or config.data.cache_dir:
        with contextlib.suppress(OSError):
            _note(folder, config).parent.mkdir(parents=True, exist_ok=True)
            _note(folder, config).touch()


def _without_code(folder: Path, config: Config, saved: Config, reads_data: bool) -> Config:
    """What an override brings in is the user's own choice."""
    is_foreign = reads_data and not _note(folder, saved).exists()
    named = plugins_of(saved) + (_data_code(saved) if is_foreign else [])
    if needed := [code for code in plugins_of(config) + _data_code(config) if code in named]:
        raise InputError(
            f"{config_path(folder)} asks to run code: {', '.join(needed)}. If you trust it, "
            "pass --trust_code (trust_code=True in Python)."
        )
    metrics = config.evaluation.metrics
    own = {k: v for k, v in metrics.items() if v not in saved.evaluation.metrics.values()}
    if reads_data and own != metrics:
        log.info("The run's own metrics are code, so they are left out without --trust_code.")
    changed: dict[str, object] = {
        "evaluation": config.evaluation.model_copy(update={"metrics": own})
    }
    if is_foreign and config.data.cache_dir == saved.data.cache_dir:  # An index can hold commands.
        changed["data"] = config.data.model_copy(update={"cache_dir": None})
    return config.model_copy(update=changed)


def plugins_of(config: Config) -> list[str]:
    entries = model_entry(config), criterion_entry(config)
    return [entry.reference for entry in entries if isinstance(entry, Plugin)]


def _data_code(config: Config) -> list[str]:
    """A bare name means a module of ours, or one in the user's own working folder."""
    corpora = [config.data, *config.data.mix]
    modules = [corpus.dataset for corpus in corpora if "/" in corpus.dataset]
    return modules + [
        f"the commands in {corpus.data_path}" for corpus in corpora if corpus.allow_commands
    ]


def _note(folder: Path, config: Config) -> Path:
    # Not under data.cache_dir, which a stranger's config could point into its own folder.
    name = digest(str(folder.resolve()), _data_code(config), config.data.cache_dir)
    return cache_root(None) / "trusted" / name
