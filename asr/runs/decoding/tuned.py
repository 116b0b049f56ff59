"""The search that `asr.evaluate --tune --save` keeps in a run, with its language model."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from asr.config import Config, DecodeConfig
from asr.support.files import as_json, stored_json, write_output, writing

FORMAT_VERSION = 1

_NAME = "decode.json"
_BLOCK = 2**24
# The weights mean nothing for another language model.
_OTHER_SEARCH = {"decode", "decode.lm", "decode.lm_order"}


def save(run: Path, settings: DecodeConfig, lm_path: Path | None) -> None:
    """The model's copy is named after its content, so that a crash leaves the earlier search."""
    name = None
    if lm_path:
        with lm_path.open("rb") as file:
            name = f"decode-{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}.lm"
            file.seek(0)
            if not (run / name).exists():
                write_output(run / name, iter(lambda: file.read(_BLOCK), b""))
    stored = settings.model_dump(exclude={"nbest"}) | {"lm": name, "lm_order": None}
    write_output(run / _NAME, as_json({"version": FORMAT_VERSION, "decode": stored}, indent=2))
    with writing(run):
        for copy in set(run.glob("decode-????????????.lm")) - {run / (name or "")}:
            copy.unlink()


def applied(config: Config, run: Path, overrides: Sequence[str]) -> Config | None:
    """The config with the run's tuned search, under the overrides. None if none applies."""
    keys = {override.partition("=")[0] for override in overrides}
    if keys & _OTHER_SEARCH or not (run / _NAME).exists():
        return None
    with stored_json(run / _NAME, FORMAT_VERSION) as saved:
        stored = {**saved["decode"]}
        stored["lm"] = stored["lm"] and str(run / Path(stored["lm"]).name)
        kept = {key: value for key, value in stored.items() if f"decode.{key}" not in keys}
        decode = DecodeConfig(**config.decode.model_dump() | kept)
    return config.model_copy(update={"decode": decode})
