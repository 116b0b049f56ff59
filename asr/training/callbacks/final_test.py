"""Score the best weights on the test sets when training ends."""

from asr.evaluation.analysis import results_folder, without_edits, write_results
from asr.evaluation.scoring import log_omissions
from asr.reporting import lines
from asr.runs.weights import fingerprint
from asr.support.log import log
from asr.training.callbacks import Callback
from asr.training.callbacks.recorder import Recorder
from asr.training.loop import Trainer


class FinalTest(Callback):
    """It follows the last save, so a restore drops its record and a later end writes it anew."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def on_finish(self, trainer: Trainer) -> None:
        if not (names := trainer.config.evaluation.test_sets):
            return
        with trainer.optimizer.averaged():
            last = trainer.strategy.weights()
        weights = trainer.group.broadcast(trainer.best.weights or last)
        system, name_of_weights = trainer.scorer.system_with(weights), fingerprint(weights)
        scores = {}
        for name in names:
            tally = trainer.scorer.score(system, trainer.scorer.plan(name))
            scores[name] = trainer.scorer.summary(tally)
            log_omissions(tally, name)
            log.info(f"Test on {name}: {lines.scores(tally.counts)}")
            if trainer.rank == 0:
                output = without_edits(results_folder(self.recorder.folder.path, name))
                basis = {"weights": name_of_weights, "tuned_on_this_data": False}
                write_results(output, trainer.data, name, tally, scores[name] | basis)
        progress = trainer.progress
        epoch = progress.epoch + 1 if progress.position else progress.epoch
        self.recorder.record(trainer, "test", epoch, test=scores, weights=name_of_weights)
