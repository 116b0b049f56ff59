"""Choose the weights after training, and add a language model or calibration where they gain."""

import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asr.adaptation.errors import Scored, shared_by
from asr.adaptation.stages import Stages, open_run
from asr.decoding.confidence import Evidence
from asr.decoding.lm import from_text
from asr.distributed.group import Group
from asr.evaluation.blending import SHARES, Ends, ScoredSplit, stays_good
from asr.runs.folder import RunFolder
from asr.runs.run import Run
from asr.runs.search import RunSearch
from asr.support.errors import InputError
from asr.support.log import log

# In standard errors. A blend or a search is the best of several tries, and so needs more.
GAIN, _CLEAR_GAIN = 1, 2


class Trial(NamedTuple):
    share: float  # That of the trained weights, beside the starting ones.
    validation: Scored
    kept: Scored | None


class Kept(NamedTuple):
    """The speech that must stay good."""

    run: Run
    before: Scored
    rate: str

    def allows(self, after: Scored) -> bool:
        return stays_good(self.before.rate(self.rate, after), after.rate(self.rate, self.before))

    def summary(self, after: Scored) -> dict[str, Any]:
        before, rate = self.before, self.rate
        rates = {"before": before.rate(rate, after), "after": after.rate(rate, before)}
        return {"rate": rate, "utterances": len(shared_by(before, after)), **rates}


def try_blends(
    run: Run, kept: Kept | None, rate: str, language: str | None, seconds: float, group: Group
) -> list[Trial]:
    """Move from the trained weights towards the starting ones, while that helps or is needed."""
    ends, trials, deadline = Ends.of(run), list[Trial](), time.monotonic() + seconds
    validation = ScoredSplit(run, "validation", group)
    guarded = kept and ScoredSplit(kept.run, "validation", group)

    def score(split: ScoredSplit, share: float, language: str | None) -> Scored:
        tally = split.tally(ends.at(share), ends.origin, f"Scoring the share {share:g}")
        scores, content = split.as_validation(tally)
        scores["data"] = {"content": content}
        return Scored.of(split.run.data, "validation", tally, scores, language, 0)

    for share in SHARES[:-1]:
        on_kept = score(guarded, share, None) if guarded else None
        trials.append(Trial(share, score(validation, share, language), on_kept))
        last, rates = trials[-1], [trial.validation.rate(rate) for trial in trials]
        other = f", and {last.kept.rate(kept.rate):.2f} to keep" if kept and last.kept else ""
        log.info(
            f"At {share:.0%} of the trained weights, the {rate.upper()} is {rates[-1]:.2f}{other}."
        )
        has_helped = len(rates) == 1 or rates[-1] < rates[-2]
        is_late = group.broadcast(time.monotonic() > deadline)
        if is_allowed(last, kept) and (is_late or not has_helped):
            break
    return trials


def best_blend(trials: Sequence[Trial], kept: Kept | None, rate: str) -> Trial | None:
    """Return the highest share that keeps what it must, unless a lower one is clearly better."""
    chosen = None
    for trial in (trial for trial in trials if is_allowed(trial, kept)):
        if not chosen or trial.validation.lead_over(chosen.validation, rate) > _CLEAR_GAIN:
            chosen = trial
    return chosen


def is_allowed(trial: Trial, kept: Kept | None) -> bool:
    return not (kept and trial.kept) or kept.allows(trial.kept)


def settle_decoding(
    stages: Stages, folder: RunFolder, plain: Scored, rate: str, tries_lm: bool
) -> Scored:
    """Score the run in its folder, with the search and the calibration that it is left with."""

    def scored(stage: str, lm: Path | None = None, **options: bool) -> Scored:
        def run() -> Run:
            for path in [folder.search, *folder.tuned_lms(), folder.calibration]:
                path.unlink(missing_ok=True)
            return open_run(folder.path, {"decode.lm": lm} if lm else {})

        return stages.score(stage, run, stages.language, calibrate=True, **options)

    result = None
    write = functools.partial(_write_lm, stages, folder, plain.seconds)
    if tries_lm and (lm := stages.journal.once("n-gram", write)):
        searched = scored("search", lm, beam=True, tune=True, save=True)
        is_kept = searched.lead_over(plain, rate) > _CLEAR_GAIN
        log.info(
            f"A language model of the transcripts takes the {rate.upper()} from "
            f"{plain.rate(rate, searched):.2f} to {searched.rate(rate, plain):.2f}, and so it is "
            f"{'kept' if is_kept else 'left out'}."
        )
        result = searched if is_kept else None
    result = result or scored("result")
    if not _calibration_gains(result.scores.get("confidence")):
        folder.calibration.unlink(missing_ok=True)
    return result


def _write_lm(stages: Stages, folder: RunFolder, pass_seconds: float) -> str | None:
    """Estimate an n-gram of the training text, if there is time to tune it for this run."""
    run, path = open_run(folder.path, {}), stages.folder / "transcripts.arpa"
    passes = passes_to_tune(run.config.criterion_type)
    if passes * pass_seconds > stages.journal.left + 0.1 * stages.journal.budget:
        return None
    try:
        options = from_text.LmOptions()
        model, _ = from_text.estimate_lm([run.data.texts()], [], lambda: run.tokenizer, options)
        from_text.write_lm(path, model)
        run = open_run(folder.path, {"decode.lm": path})
        RunSearch(run).beam(run.task(*run.weights()))  # The model may be unable to write its words.
    except InputError as error:
        log.info(f"No language model is tried: {error}")
        return None
    return str(path)


def passes_to_tune(criterion: str) -> float:
    """Return the time of tuning a search, in passes. Each trial runs a transducer's joiner."""
    return {"ctc": 2.5, "seq2seq": math.inf}.get(criterion, 60)


def _calibration_gains(quality: dict[str, Any] | None) -> bool:
    """Fitting gains a nat a coefficient by chance alone (Akaike), so more than that is asked."""
    if not quality or quality["nce"] is None:
        return False
    words, wrong = quality["words"], quality["wrong"]
    entropy = -sum(count * math.log(count / words) for count in (wrong, words - wrong))
    before = quality["uncalibrated"]["nce"]
    return (quality["nce"] - before) * entropy > len(Evidence._fields) + 1
