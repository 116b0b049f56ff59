"""Keep a run's best weights, and replace them only by weights that do better on the same data."""

from dataclasses import dataclass
from typing import Any

from asr.distributed.group import DataFault
from asr.evaluation.analysis import content_hash
from asr.evaluation.scoring import Scorer, Scores
from asr.runs.folder import RunFolder
from asr.runs.progress import Progress, is_better
from asr.runs.scores import save_best_validation
from asr.runs.weights import fingerprint, read_weights, write_weights
from asr.support.errors import RunError
from asr.support.files import writing
from asr.support.log import log
from asr.tasks.task import Weights
from asr.text.normalised import headline_of


@dataclass
class Best:
    """The best weights so far, with their score. All ranks must call each method together."""

    weights: Weights | None  # Rank 0 holds them unsharded.
    progress: Progress
    scorer: Scorer
    folder: RunFolder
    is_start: bool = False  # True if a run that has made no update yet starts from these weights.

    def note_start(self, weights: Weights) -> None:
        """Take the weights that training is about to start or continue from."""
        if self.weights and not (self.progress.updates or self.progress.records):
            self.is_start = fingerprint(self.weights) == fingerprint(weights)

    def rescore_under(self, conditions: list[Any]) -> None:
        """Score the best weights again if their score comes from other conditions than these."""
        progress, config = self.progress, self.scorer.config
        if conditions == progress.criteria:
            return
        if weights := self.scorer.group.broadcast(self.weights):
            scores, new_conditions, data = self._validate(weights)
            if new_conditions != conditions:
                message = "The validation audio changed while it was scored. Let it settle."
                raise DataFault(self.scorer.group, RunError(message))
            progress.rescore_best(scores, config)
            self._record(weights, scores, data)
            log.info(
                "The best weights have no score on the validation data as it is now, so they were "
                f"scored again: {config.evaluation.monitor} {_formatted(progress.best_monitored)}."
            )
        progress.criteria = conditions

    def compare_with_saved(self) -> None:
        """Keep the better of these weights and the folder's, which may be a later checkpoint's."""
        progress, config, folder = self.progress, self.scorer.config, self.folder
        monitor, saved = config.evaluation.monitor, read_weights(folder, best=True)
        scores, conditions, data = self._validate(saved)
        score = headline_of(scores)[monitor]
        self.rescore_under(conditions)
        if is_better(score, progress.score_of_best_weights(), config) or not self.weights:
            self.weights, progress.later_best = saved, score
            self._record(saved, scores, data)
            log.info(
                f"{folder.weights(best=True)}, with {monitor} "
                f"{_formatted(score)}, is better than the best of the checkpoint that "
                "continues, and stays the best."
            )
        elif self.scorer.group.rank == 0:
            backup = folder.set_aside(folder.best_weights(), "outscored", copy=True)
            log.info(f"The best weights are the checkpoint's. The others are kept in {backup}.")
            with writing(folder.path):
                write_weights(folder, self.weights, best=True)

    def _validate(self, weights: Weights) -> tuple[Scores, list[Any], str]:
        """Return the scores on the first validation set, their conditions, and the set's hash."""
        scorer = self.scorer
        tallies, scores = scorer.validate(scorer.task_with(weights))
        split = next(iter(scores))
        data = content_hash(scorer.data, split, tallies[split])
        return scores[split], scorer.conditions(tallies), data

    def _record(self, weights: Weights, scores: Scores, data: str) -> None:
        if self.scorer.group.rank == 0:
            save_best_validation(self.folder, fingerprint(weights), scores, data)


def _formatted(score: float | None) -> str:
    return "none" if score is None else f"{score:.3f}"
