"""`--init_from`: start from another run's weights, as far as they fit."""

from pathlib import Path

from asr.runs.weights import read_preferred, weights_path
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.system.system import System
from asr.text import Preprocessor


def take_what_fits(system: System, tokens: list[str], source: Path) -> None:
    """`source` is a run folder, or the model's file in one."""
    folder, best = (source.parent, source.suffix == ".best") if source.is_file() else (source, True)
    if not any(weights_path(folder, best=is_best).exists() for is_best in (False, True)):
        raise InputError(f"--init_from: {folder} has no model.checkpoint. Give a run folder.")
    theirs, origin = read_preferred(folder, best)
    ours = system.state_dict()
    fitting = [name for name in ours if name in theirs and theirs[name].shape == ours[name].shape]
    if (folder / "text.json").exists() and Preprocessor.load(folder).tokens != tokens:
        # Another alphabet of the same size fits by shape, and would mean the wrong letters.
        classes = (system.criterion.num_outputs,)
        outputs = [
            name for name in ours if name.startswith("model.") and ours[name].shape[:1] == classes
        ]
        per_class = ("criterion.", *(name.rpartition(".")[0] + "." for name in outputs[-1:]))
        fitting = [name for name in fitting if not name.startswith(per_class)]
    if not fitting:
        raise InputError(f"--init_from: no tensor of {origin} fits this model. Use its model keys.")
    system.load_state_dict({name: theirs[name] for name in fitting}, strict=False)
    log.info(f"Took {len(fitting)} of {len(ours)} tensors from {origin}.")
    if fresh := [name for name in ours if name not in fitting]:
        log.info(f"These start afresh: {shortlist(fresh, 100)}.")
    if unused := [name for name in theirs if name not in ours]:
        log.info(f"These have no place here: {shortlist(unused, 100)}.")
