"""Read and write `adapt.json`, which says what `asr.adapt` has made, and how good it is."""

from typing import Any

from asr.runs.folder import RunFolder
from asr.support.files import as_json, stored_json, write_output

FORMAT_VERSION = 1


def write(folder: RunFolder, **findings: Any) -> None:
    write_output(folder.adaptation, as_json({"version": FORMAT_VERSION, **findings}, indent=2))


def read(folder: RunFolder) -> dict[str, Any]:
    with stored_json(folder.adaptation, FORMAT_VERSION) as stored:
        checked = {key: stored[key] for key in ("chosen", "method", "baselines")}
        verdict, result = list(map(str, stored["verdict"])), dict(stored["result"])
        return stored | checked | {"verdict": verdict, "result": result}
