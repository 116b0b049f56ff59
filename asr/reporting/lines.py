"""The log lines that users' parsers read. Their wording is part of the public contract."""

import math
from collections.abc import Mapping
from typing import Any

from asr.support.log import clock
from asr.text.counts import ErrorCounts

_NAMES = {"loss": "Loss", "cer": "CER", "wer": "WER"}
# How a report words each result of `RunScores.classify_weights`.
WEIGHTS_PHRASES = {
    "best": "of the best weights",
    "last": "of the last weights",
    "other": "of earlier weights, which the run no longer has",
    "unknown": "of weights that it does not name, which may be earlier weights",
}


def scores(counts: ErrorCounts) -> str:
    summary = counts.summary().items()
    return _format_scores({key: math.nan if value is None else value for key, value in summary})


def epoch_complete(
    epoch: int, updates: int, counts: ErrorCounts, seconds: float, rate: float
) -> str:
    return (
        f"Epoch {epoch} complete. nUpdates {updates}, {scores(counts)}, "
        f"Time {seconds:.3f} (s), LR {rate:.3f}"
    )


def pace(rate: float, audio_speed: float, seconds_left: float) -> str:
    """Show the speed and a readable rate, since `epoch_complete` often rounds the rate to zero."""
    left = f", about {clock(seconds_left)} left" if seconds_left else ""
    return f"Learning rate {rate:.3g}, {audio_speed:,.0f} s of audio a second{left}."


def validation(counts: ErrorCounts, best: Mapping[str, float]) -> str:
    return f"Validation Set: {scores(counts)}, {_format_scores(best, 'Best ')}"


def normalised(scores: Mapping[str, Any], effect: str) -> str | None:
    """Show the normalised rates if they differ or lead. `effect` says what their lead means."""
    part = scores["normalised"]
    if not part["is_headline"] and all(part[key] == scores[key] for key in ("cer", "wer")):
        return None
    rates = f"Without case and punctuation: CER {part['cer']:.3f}, WER {part['wer']:.3f}."
    lead = f" The model and the references differ in those, so {effect}."
    return rates + lead * part["is_headline"]


def timing(milliseconds: Mapping[str, float]) -> str:
    return "Timing Info: " + ", ".join(f"{name} : {ms:.2f}ms" for name, ms in milliseconds.items())


def _format_scores(values: Mapping[str, float], prefix: str = "") -> str:
    return ", ".join(f"{prefix}{name} {values[key]:.3f}" for key, name in _NAMES.items())


def caveats(results: Mapping[str, Any]) -> list[str]:
    """List the reasons in a summary why its scores are better than new speech would give."""
    reasons = ["tuned on this data"] if results.get("tuned_on_this_data") else []
    if count := results.get("trained_on"):
        reasons.append(f"trained on {count:,} of these utterances")
    return reasons
