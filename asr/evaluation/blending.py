"""Blend a run's weights with others, at the share that does best on validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from asr.distributed.group import Group
from asr.evaluation.analysis import content_hash
from asr.evaluation.meters import Tally
from asr.evaluation.scoring import Scorer, Scores
from asr.inference.route import InferenceOptions
from asr.reporting.tables import as_columns
from asr.runs import derived
from asr.runs.folder import RunFolder
from asr.runs.progress import is_better
from asr.runs.run import Run
from asr.runs.scores import save_best_validation
from asr.runs.weights import fingerprint, read_start
from asr.support.errors import InputError
from asr.tasks.task import Weights
from asr.text.normalised import KEY, headline_of
from asr.text.scripts import has_words

SHARES = 1.0, 0.75, 0.5, 0.25, 0.0
# Speech stays good if its error rate rises by at most this many points, or by this share of it.
_MOST_POINTS_LOST, _MOST_SHARE_LOST = 0.3, 0.05


class Ends(NamedTuple):
    """The weights of a blend at the shares 1 and 0."""

    own: Weights
    other: Weights
    origin: Path

    @classmethod
    def of(cls, run: Run, others: Sequence[Run] = ()) -> Self:
        """Pair a run with the mean of `others`, or without any, with its starting weights."""
        own, origin = run.weights()
        if others:
            weights = [_fitting_weights(run, own, other) for other in others]
            return cls(own, derived.weighted_mean(weights, [1] * len(weights)), origin)
        start = read_start(run.folder)
        if fingerprint(own) == fingerprint(start):  # A blend may gain where training has not.
            own, origin = run.weights(best=False)
        return cls(own, start, origin)

    def at(self, share: float) -> Weights:
        return derived.weighted_mean([self.own, self.other], [share, 1 - share])


class ScoredSplit:
    """A split, on which any weights of a run's model can be scored. All ranks act together."""

    def __init__(self, run: Run, split: str, group: Group) -> None:
        self.run, self.split = run, split

        def open_split(_: object = None) -> None:
            self.scorer = Scorer.for_run(run, split, InferenceOptions(), group)

        group.prepare(open_split, open_split)

    def tally(self, weights: Weights, origin: Path, title: str) -> Tally:
        task = self.run.task(weights, origin).place_on(self.scorer.group.device)
        with self.scorer.group.watched():
            return self.scorer.score(task, self.scorer.plan(self.split), title=title)

    def as_validation(self, tally: Tally) -> tuple[Scores, str]:
        """Return the scores as a training's validation has them, and the hash of their data."""
        return self.scorer.summary(tally, True), content_hash(self.run.data, self.split, tally)


def stays_good(before: float, after: float) -> bool:
    return after - before <= max(_MOST_POINTS_LOST, _MOST_SHARE_LOST * before)


@dataclass(frozen=True)
class BlendOptions:
    output: Path
    overwrite: bool = False
    share: float | None = None  # None chooses it on validation.


def blend(
    run: Run,
    others: Sequence[Run],
    kept: tuple[Run, str] | None,
    options: BlendOptions,
    group: Group,
) -> None:
    """Write the blend as one rank of the group. `kept` is the speech that must stay good."""
    target = RunFolder(options.output)
    derived.check_output(target, options.overwrite, [source.folder for source in (run, *others)])
    share, validation = options.share, None
    if share is None:
        share, validation = _choose_share(run, others, kept, group)
    if group.rank == 0:
        weights = Ends.of(run, others).at(share)
        derived.write_blend(run.folder, target, weights, derived.trained_by([run, *others]))
        if validation:
            save_best_validation(target, fingerprint(weights), *validation)
        rest = ", ".join(str(other.folder) for other in others) or "its starting weights"
        print(f"{target} holds {share:.0%} of {run.folder}, and {1 - share:.0%} of {rest}.")


def _choose_share(
    run: Run, others: Sequence[Run], kept: tuple[Run, str] | None, group: Group
) -> tuple[float, tuple[Scores, str]]:
    """Return the best share, with its validation scores and the hash of their data."""
    config, name = run.config, run.config.evaluation.validation_sets[0]
    if config.data.train_on_validation:
        raise InputError(f"{run.folder} has trained on its validation split. Give --share.")
    # What any of the runs has trained on is no validation for the blend.
    run.history = run.history._replace(trained=derived.trained_by([run, *others]))
    run.data.check_validation_splits([name])
    ends, validation = Ends.of(run, others), ScoredSplit(run, name, group)
    validations, kept_rates, guarded = {}, {}, kept and ScoredSplit(*kept, group)
    for share in SHARES:
        scored = ends.at(share), ends.origin, f"Scoring the share {share:g}"
        validations[share] = validation.as_validation(validation.tally(*scored))
        if guarded:
            tally = guarded.tally(*scored)
            rate = "wer" if has_words(row.reference for row in tally.transcripts) else "cer"
            kept_rates[share] = guarded.scorer.summary(tally)[KEY][rate]
    monitor, best = config.evaluation.monitor, 0.0
    values = {share: headline_of(scores).get(monitor) for share, (scores, _) in validations.items()}
    for share in reversed(SHARES):
        is_allowed = not kept or stays_good(kept_rates[0], kept_rates[share])
        if is_allowed and is_better(values[share], values[best], config):
            best = share
    if group.rank == 0:
        table = [["share", f"validation {monitor}", *["errors on --keep"] * bool(kept)]]
        for share in SHARES:
            numbers = [values[share], *([kept_rates[share]] if kept else [])]
            table.append([f"{share:g}", *("-" if n is None else f"{n:.3f}" for n in numbers)])
        print(as_columns(table, justify="right"))
    return best, validations[best]


def _fitting_weights(run: Run, own: Weights, other: Run) -> Weights:
    weights = other.weights()[0]
    shapes = ({name: tensor.shape for name, tensor in side.items()} for side in (own, weights))
    if next(shapes) != next(shapes) or run.tokenizer.tokens != other.tokenizer.tokens:
        raise InputError(
            f"{other.folder} has another model or other tokens than {run.folder}. Blend runs that "
            "started from the same weights, or pass --start for the weights that this one did."
        )
    return weights
