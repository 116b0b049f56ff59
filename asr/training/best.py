"""The best weights of a run. They are only replaced by weights that do better on the same data."""

from dataclasses import dataclass
from typing import Any

from asr.distributed.group import DataFault
from asr.evaluation.analysis import content_of
from asr.evaluation.scoring import Scorer, Scores
from asr.runs.folder import RunFolder
from asr.runs.progress import Progress, is_better
from asr.runs.scores import keep_validation
from asr.runs.weights import fingerprint, read_weights, write_weights
from asr.support.errors import RunError
from asr.support.files import writing
from asr.support.log import log
from asr.tasks.task import Weights


@dataclass
class Best:
    """All ranks must call each method together."""

    weights: Weights | None  # Whole on rank 0.
    progress: Progress
    scorer: Scorer
    folder: RunFolder

    def measure_under(self, conditions: list[Any]) -> None:
        """Make the best score one that a validation under these conditions can be compared with."""
        progress, config = self.progress, self.scorer.config
        if conditions == progress.criteria:
            return
        if weights := self.scorer.group.broadcast(self.weights):
            scores, found, data = self._validate(weights)
            if found != conditions:
                message = "The validation audio changed while it was scored. Let it settle."
                raise DataFault(self.scorer.group, RunError(message))
            progress.rescore_best(scores, config)
            self._record(weights, scores, data)
            log.info(
                "The best weights have no score on the validation data as it is now, so they were "
                f"scored again: {config.evaluation.monitor} {_shown(progress.best_monitored)}."
            )
        progress.criteria = conditions

    def weigh_against_files(self) -> None:
        """Keep the better of these weights and the folder's, which may be a later checkpoint's."""
        progress, config, folder = self.progress, self.scorer.config, self.folder
        monitor, rival = config.evaluation.monitor, read_weights(folder, best=True)
        scores, conditions, data = self._validate(rival)
        self.measure_under(conditions)
        if is_better(scores[monitor], progress.score_of_best_weights(), config) or not self.weights:
            self.weights, progress.later_best = rival, scores[monitor]
            self._record(rival, scores, data)
            log.info(
                f"{folder.weights(best=True)}, with {monitor} "
                f"{_shown(scores[monitor])}, is better than the best of the checkpoint that "
                "continues, and stays the best."
            )
        elif self.scorer.group.rank == 0:
            place = folder.set_aside(folder.best_weights(), "outscored", copy=True)
            log.info(f"The best weights are the checkpoint's. The others are kept in {place}.")
            with writing(folder.path):
                write_weights(folder, self.weights, best=True)

    def _validate(self, weights: Weights) -> tuple[Scores, list[Any], str]:
        """The scores on the first set, their conditions, and a hash of that set."""
        scorer = self.scorer
        tallies, scores = scorer.validate(scorer.task_with(weights))
        split = next(iter(scores))
        return (
            scores[split],
            scorer.conditions(tallies),
            content_of(scorer.data, split, tallies[split]),
        )

    def _record(self, weights: Weights, scores: Scores, data: str) -> None:
        if self.scorer.group.rank == 0:
            keep_validation(self.folder, fingerprint(weights), scores, data)


def _shown(score: float | None) -> str:
    return "none" if score is None else f"{score:.3f}"
