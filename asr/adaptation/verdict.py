"""Say in a few plain lines what an adaptation has found, and what would help most next."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asr.adaptation.corpus import Corpus, describe
from asr.adaptation.errors import Scored
from asr.adaptation.finishing import Trial
from asr.adaptation.recipes import FINE_TUNED, NEW_HEAD
from asr.adaptation.training import Trained

UNTOUCHED = "untouched"

_FEW_ERRORS = {"wer": 5, "cer": 2}


@dataclass
class Outcome:
    """All that the verdict rests on. The job fills it in as it goes."""

    corpus: Corpus
    baselines: dict[str, Scored]  # The best comes first.
    unused: dict[str, str]
    is_unknown_language: bool = False
    why_untrained: str = ""  # Why there was no training, if there was none.
    trainee: str = ""
    trained: Trained | None = None
    attempt: Trial | None = None  # The trained weights, or their best blend, if that is not kept.
    chosen: str = ""
    method: str = UNTOUCHED
    share: float = 1.0
    kept: dict[str, Any] | None = None
    has_forgotten: bool = False  # True if, unblended, they lose too much of the speech to keep.
    additions: list[str] = field(default_factory=list)
    unlearned: list[str] = field(default_factory=list)

    @property
    def rate(self) -> str:
        """Where no model knows the language, nearly each of their words is wrong."""
        return "cer" if self.is_unknown_language else self.corpus.rate


def lines(outcome: Outcome, result: Scored, folder: Path) -> list[str]:
    name = outcome.rate
    said = [f"Validation {name.upper()}, without case and punctuation:"]
    for model, scored in outcome.baselines.items():
        said.append(f"  {model}, untouched: {_rate(scored, name)}")
    said += [f"  {model}: not tried, since {reason}" for model, reason in outcome.unused.items()]
    said.append(f"  {folder}: {_rate(result, name)}")
    said += filter(None, [_what_it_is(outcome, folder, name), _difference(outcome, result, name)])
    if kept := outcome.kept:
        said.append(
            f"On {kept['utterances']:,} utterances of the speech to keep, the "
            f"{kept['rate'].upper()} was {kept['before']:.2f} and is {kept['after']:.2f}."
        )
    if outcome.unlearned:
        said.append(f"Like the transcripts, it writes no {' or '.join(outcome.unlearned)}.")
    return [*said, f"What would help most: {_advice(outcome, result, name)}"]


def _rate(scored: Scored, rate: str) -> str:
    return f"{scored.rate(rate):.2f} on {len(scored.rows):,} utterances"


def _what_it_is(outcome: Outcome, folder: Path, rate: str) -> str:
    opening = "No model knows this language. " if outcome.is_unknown_language else ""
    additions = f", with {' and '.join(outcome.additions)}" if outcome.additions else ""
    epochs = f"{outcome.trained.epochs:,.1f} epochs" if outcome.trained else ""
    if outcome.method == NEW_HEAD:
        head = f"a new head on the encoder of {outcome.chosen}, trained for {epochs}"
        return f"{opening}{folder} is {head}{additions}."
    if outcome.method == FINE_TUNED:
        how = f"fine-tuned for {epochs}{_blend(outcome.share)}"
        return f"{opening}{folder} is {outcome.chosen}, {how}{additions}."
    reason = f"Nothing was trained, since {outcome.why_untrained}."
    if attempt := outcome.attempt:
        how = f"Trained for {epochs}{_blend(attempt.share)}"
        tried = f"{how}, {outcome.trainee} gave {_rate(attempt.validation, rate)}"
        fault = "lost too much of the speech to keep" if outcome.has_forgotten else ""
        reason = f"{tried}, which {fault or 'does not beat the best baseline by more than chance'}."
    return f"{opening}{reason} So {folder} is {outcome.chosen}, untouched{additions}."


def _blend(share: float) -> str:
    return f" and blended with {1 - share:.0%} of its starting weights" * (share < 1)


def _difference(outcome: Outcome, result: Scored, rate: str) -> str | None:
    if not outcome.baselines or (outcome.method == UNTOUCHED and not _has_lm(result)):
        return None
    name, baseline = next(iter(outcome.baselines.items()))
    difference = result.difference_from(baseline, rate)
    low, high = difference.interval
    interval = f"{low:+.2f} to {high:+.2f}" if math.isfinite(high - low) else "unbounded"
    share = -difference.value / max(baseline.rate(rate, result), 1e-9)
    return (
        f"That is {share:.0%} fewer errors than {name} makes: {difference.value:+.2f} points, with "
        f"a 95% interval of {interval} over {difference.blocks:,} {difference.resampled}. "
        "Validation chose this run, so quote its score on other speech."
    )


def _has_lm(result: Scored) -> bool:
    return "decode" in result.scores


def _advice(outcome: Outcome, result: Scored, rate: str) -> str:
    corpus, trained = outcome.corpus, outcome.trained
    speech = f"more transcribed speech than these {describe(corpus.train)}."
    if not trained:
        return "more --minutes, or a GPU." if "time" in outcome.why_untrained else speech
    if outcome.has_forgotten:
        return "more speech as --keep, so that more of it is replayed."
    if outcome.method == UNTOUCHED and result.rate(rate) < _FEW_ERRORS[rate]:
        return (
            "hotwords for the names and terms that it misses. With so few errors, many may be the "
            "transcripts' own, which asr.audit finds."
        )
    if not trained.has_converged and trained.epochs < (30 if outcome.method == NEW_HEAD else 3):
        return "more --minutes, or a GPU, since the time has limited the training."
    text = " So would more text, for the language model (asr.lm)." if _has_lm(result) else ""
    return speech + text
