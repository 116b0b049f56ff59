"""The search that `asr.evaluate --tune --save` keeps in a run, with its language model."""

from collections.abc import Sequence
from pathlib import Path

from asr.config import Config, DecodeConfig
from asr.runs.decoding.fitted_data import FittedData, checked
from asr.support.files import as_json, file_checksum, stored_json, write_output, writing

FORMAT_VERSION = 1

_NAME = "decode.json"
_COPIES = "decode-????????????.lm"
FILE_PATTERNS = (_NAME, _COPIES)
_BLOCK = 2**24
# The weights mean nothing for another language model.
_OTHER_SEARCH = {"decode", "decode.lm", "decode.lm_order"}


def save(
    run: Path, settings: DecodeConfig, lm_path: Path | None, fitted_on: FittedData | None = None
) -> str | None:
    """Return the name of the model's copy.

    The copy is named after its content, so that a crash leaves the earlier search.
    """
    name = f"decode-{file_checksum(lm_path)[:12]}.lm" if lm_path else None
    if lm_path and name and not (run / name).exists():
        with lm_path.open("rb") as file:
            write_output(run / name, iter(lambda: file.read(_BLOCK), b""))
    decode = settings.model_dump(exclude={"nbest"}) | {"lm": name, "lm_order": None}
    stored = {"version": FORMAT_VERSION, "decode": decode}
    write_output(run / _NAME, as_json(stored | ({"fitted_on": fitted_on} if fitted_on else {}), 2))
    with writing(run):
        for copy in set(run.glob(_COPIES)) - {run / (name or "")}:
            copy.unlink()
    return name


def fitted_on(run: Path) -> FittedData | None:
    with stored_json(run / _NAME, FORMAT_VERSION) as saved:
        return checked(saved.get("fitted_on"))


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
