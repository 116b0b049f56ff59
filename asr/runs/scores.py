"""Read a run's scores, each matched to the weights that it was measured on.

best.json holds the best weights' validation where metrics.jsonl does not: after they were scored
again on changed data, or after the run went back to before their record.
"""

import contextlib
import json
import time
from typing import Any

from asr.config import Config
from asr.reporting import Record
from asr.runs import migrate
from asr.runs.folder import RunFolder
from asr.runs.progress import is_better
from asr.runs.weights import fingerprint, read_weights
from asr.support.errors import InputError
from asr.support.files import as_json, read_lines, stored_json, write_output
from asr.text.normalised import headline_of, is_headline

FORMAT_VERSION = 1


def read_records(folder: RunFolder) -> list[Record]:
    """Read the metrics, also while a run writes to them."""
    path, records = folder.metrics, []
    lines = list(read_lines(path)) if path.exists() else []
    for number, line in lines:
        try:
            record = migrate.record(json.loads(line))
            records.append(record | {key: record[key] for key in ("event", "epoch", "updates")})
        except (ValueError, TypeError, KeyError, RecursionError):
            is_being_written = number == lines[-1][0] and line.lstrip().startswith("{")
            if not is_being_written:
                raise InputError(
                    f"{path}, line {number}: not a record. --restore writes the file anew."
                ) from None
    return records


def save_best_validation(folder: RunFolder, weights: str, scores: Record, data: str | None) -> None:
    record = {"time": round(time.time(), 3), "weights": weights, "data": data, "validation": scores}
    write_output(folder.best_score, as_json({"version": FORMAT_VERSION, **record}, indent=2))


class RunScores:
    def __init__(self, folder: RunFolder) -> None:
        self._fingerprints: dict[str, str] = {}
        for name in ("best", "last"):
            with contextlib.suppress(InputError):  # A run that has just started has no best.
                weights = read_weights(folder, best=name == "best", mapped=True)
                self._fingerprints[name] = fingerprint(weights)
        self.records = read_records(folder)
        self._validations = [record for record in self.records if record.get("validation")]
        if folder.best_score.exists():
            with stored_json(folder.best_score, FORMAT_VERSION) as stored:
                kept = {key: stored[key] for key in ("time", "weights", "data", "validation")}
            self._validations += [kept] if kept["validation"] else []

    def classify_weights(self, weights: str | None) -> str:
        """Classify a fingerprint as the run's `best`, `last` or `other` weights, or `unknown`."""
        if not weights:
            return "unknown"
        return next((key for key, value in self._fingerprints.items() if value == weights), "other")

    def validation(self, weights: str | None = None) -> Record | None:
        """Return the latest validation of the weights with this fingerprint, by default the best.

        Its `epoch` is the one that the weights are from, or None if the records no longer have it.
        """
        best = self._fingerprints.get("best")
        weights = weights or best
        if weights and (scored := [r for r in self._validations if r.get("weights") == weights]):
            return max(scored, key=lambda r: r["time"]) | {"epoch": scored[0].get("epoch")}
        return migrate.best_validation(self.records) if weights == best else None

    def gain(self, config: Config, weights: str | None = None) -> str | None:
        """Say what these weights, by default the best, gain over the run's starting weights."""
        start = next((record for record in self._validations if record.get("updates") == 0), None)
        if not (start and (result := self.validation(weights))) or config.data.train_on_validation:
            return None
        monitor = config.evaluation.monitor
        before, after = (headline_of(r["validation"]).get(monitor) for r in (start, result))
        name = monitor.upper() if monitor in ("cer", "wer") else monitor
        if name != monitor and is_headline(result["validation"]):
            name += " without case and punctuation"
        if result["weights"] == start["weights"]:
            score = "" if after is None else f", with a validation {name} of {after:.2f}"
            return f"Training has gained nothing. These are its starting weights{score}."
        if result["data"] != start["data"] or before is None or after is None:
            return (
                f"The starting weights have no {name} on the validation data as it is now, so the "
                "gain over them is not known."
            )
        change = f"from {before:.2f} with the starting weights to {after:.2f}"
        if not is_better(after, before, config):
            return f"Training has gained nothing. It takes the validation {name} {change}."
        share = f", which is {abs(after / before - 1):.0%} better" if before else ""
        return f"Training takes the validation {name} {change}{share}."

    def tests(self) -> dict[str, dict[str, Any]]:
        """Return the final test's scores by split, if it tested the weights that commands use."""
        last = self.records[-1] if self.records else {}
        used = next(iter(self._fingerprints.values()), None)
        return last.get("test", {}) if last.get("weights", used) == used else {}
