"""Fill the user's run folder with the weights that have won, and all that they need."""

from pathlib import Path

from asr.adaptation.finishing import Trial
from asr.adaptation.stages import open_run
from asr.evaluation.blending import Ends
from asr.runs.derived import copy_files
from asr.runs.folder import RunFolder
from asr.runs.run import Run
from asr.runs.scores import save_best_validation
from asr.runs.weights import fingerprint, write_weights
from asr.support.files import writing


def install_trained(source: RunFolder, winner: Trial, folder: RunFolder) -> None:
    """Copy a training without its checkpoints. The best weights are those of the winning blend."""
    with writing(folder.path):
        copy_files([*source.description(), source.log, *_result_files(source)], folder)
        if source.start.exists():
            weights = Ends.of(open_run(source.path, {})).at(winner.share)
            write_weights(folder, weights, best=True)
            scores = dict(winner.validation.scores)
            content = scores.pop("data")["content"]
            save_best_validation(folder, fingerprint(weights), scores, content)


def install_untouched(run: Run, folder: RunFolder) -> None:
    """Copy a converted model, with the config under which it is open."""
    description = [path for path in run.folder.description() if path != run.folder.config]
    folder.write_description(folder.config_file(run.config.model_dump()))
    with writing(folder.path):
        copy_files([*description, *_result_files(run.folder)], folder)


def _result_files(folder: RunFolder) -> list[Path]:
    return list(filter(Path.is_file, folder.results()))
