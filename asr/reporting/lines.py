"""The log lines that users' parsers read. Their wording is part of the public contract."""

import math
from collections.abc import Mapping
from typing import Any

from asr.support.log import clock
from asr.text.counts import ErrorCounts


def scores(counts: ErrorCounts) -> str:
    summary = counts.summary()
    return _three({key: math.nan if summary[key] is None else summary[key] for key in _NAMES})


def epoch_complete(
    epoch: int, updates: int, counts: ErrorCounts, seconds: float, rate: float
) -> str:
    return (
        f"Epoch {epoch} complete. nUpdates {updates}, {scores(counts)}, "
        f"Time {seconds:.3f} (s), LR {rate:.3f}"
    )


def pace(rate: float, audio_speed: float, seconds_left: float) -> str:
    """For people: the rate in `epoch_complete` has three decimals, which are often all zero."""
    left = f", about {clock(seconds_left)} left" if seconds_left else ""
    return f"Learning rate {rate:.3g}, {audio_speed:,.0f} s of audio a second{left}."


def validation(counts: ErrorCounts, best: Mapping[str, float]) -> str:
    return f"Validation Set: {scores(counts)}, {_three(best, 'Best ')}"


def timing(milliseconds: Mapping[str, float]) -> str:
    return "Timing Info: " + ", ".join(f"{name} : {ms:.2f}ms" for name, ms in milliseconds.items())


_NAMES = {"loss": "Loss", "cer": "CER", "wer": "WER"}


def _three(values: Mapping[str, float], prefix: str = "") -> str:
    return ", ".join(f"{prefix}{name} {values[key]:.3f}" for key, name in _NAMES.items())


def caveats(results: Mapping[str, Any]) -> list[str]:
    """Why an evaluation's scores are better than new speech would give, from its summary."""
    found = ["tuned on this data"] if results.get("tuned_on_this_data") else []
    if count := results.get("trained_on"):
        found.append(f"trained on {count:,} of these utterances")
    return found


def whose_weights(name: str) -> str:
    """Words for what `RunScores.whose` gives."""
    return {
        "best": "of the best weights",
        "last": "of the last weights",
        "other": "of earlier weights, which the run no longer has",
        "unknown": "of weights that it does not name, which may be earlier weights",
    }[name]
