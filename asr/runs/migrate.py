"""Convert what earlier releases stored to the current format, in memory only."""

import copy
import json
import re
from collections.abc import Iterable
from typing import Any

from asr.config import Config
from asr.support.files import check_version

_CONFIG_VERSION = Config.model_fields["version"].default
_DROPPED_KEYS = {"optim": ["keyed_dropout"], "data": ["fill_batches", "vary_copies"]}
# The conformer's layers had numbers. The names sort as the numbers did, because the fingerprints in
# calibrations and journals take the parameters in that order.
_FEED_FORWARD = {"0": "input_norm", "1": "intermediate", "4": "output"}
_LAYER_NAMES = {
    "first": _FEED_FORWARD,
    "second": _FEED_FORWARD,
    "gated": {"0": "input_norm", "1": "linear"},
    "output": {"0": "input_norm", "2": "linear"},
}
_NUMBERED_LAYER = re.compile(r"\b(first|second|gated|output)\.(\d)\b")
_BLOCK_MARK = "convolution.gated.0.weight"  # Only a conformer block with numbers has this weight.


def config(stored: Any, origin: object) -> Any:
    """Return a stored config as version 2 has it. A malformed one is left to the schema."""
    sections = [stored.get(name) for name in _DROPPED_KEYS] if isinstance(stored, dict) else [None]
    if not all(isinstance(section, dict) for section in sections):
        return stored
    if isinstance(version := stored.get("version"), int):
        check_version(version, _CONFIG_VERSION, origin)
        return stored
    stored = copy.deepcopy(stored)
    for section, keys in _DROPPED_KEYS.items():
        stored[section] = {key: value for key, value in stored[section].items() if key not in keys}
    if isinstance(text := stored["data"].get("text"), dict):
        text.pop("version", None)
    optim = stored["optim"]
    if stored.get("model_type") in ("conformer", "pretrained"):
        if isinstance(optim.get("freeze"), list):
            optim["freeze"] = list(map(_with_layer_names, optim["freeze"]))
        if isinstance(ratios := optim.get("rate_ratios"), dict):
            optim["rate_ratios"] = {_with_layer_names(key): ratios[key] for key in ratios}
    return stored


def weights(stored: dict[str, Any], names: Iterable[str] = ()) -> dict[str, Any]:
    """Rename the conformer's layers. `names` are all the weights, if `stored` has only some."""
    blocks = tuple(
        name.removesuffix(_BLOCK_MARK) for name in names or stored if name.endswith(_BLOCK_MARK)
    )
    return {
        _with_layer_names(name) if name.startswith(blocks) else name: value
        for name, value in stored.items()
    }


def checkpoint(state: dict[str, Any], origin: object) -> dict[str, Any]:
    names, progress = list(state["weights"]), state["progress"]
    if progress["records"]:
        progress.setdefault("learning_rate", json.loads(progress["records"][-1])["learning_rate"])
    return state | {
        "config": config(state["config"], origin),
        "text": state.get("text", state["config"]["data"].get("text", {})),
        "weights": weights(state["weights"]),
        "best_weights": state["best_weights"] and weights(state["best_weights"]),
        "optimizer": {
            slot: weights(value, names) if isinstance(value, dict) else value
            for slot, value in state["optimizer"].items()
        },
    }


def record(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in the timings that an older line of `metrics.jsonl` lacks."""
    if "ranks" not in stored:
        return stored
    absent = {"fallbacks": {}, "starved_share": 0, "replayed_share": 0, "seconds_a_step": 0}
    return stored | {"ranks": [absent | rank for rank in stored["ranks"]]}


def best_validation(records: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Find the best validation of a run whose records do not name their weights."""
    validations = [entry for entry in records if entry.get("validation")]
    marked = [entry for entry in validations if entry.get("is_best")]
    lowest = min(validations, key=lambda entry: entry["validation"]["cer"], default=None)
    best = marked[-1] if marked else lowest
    return None if not best or "weights" in best else best


def validated_ids(records: list[dict[str, Any]]) -> frozenset[str]:
    """Return the utterances that a run without `holdout.json` is known to have validated on."""
    samples = [entry.get("samples", []) for entry in records if entry.get("validation")]
    return frozenset(row["id"] for rows in samples[-1:] for row in rows)


def _with_layer_names(name: str) -> str:
    def named(match: re.Match[str]) -> str:
        return f"{match[1]}.{_LAYER_NAMES[match[1]].get(match[2], match[2])}"

    return _NUMBERED_LAYER.sub(named, str(name))
