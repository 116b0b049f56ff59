"""`--init_from`: start from another run's weights, as far as they fit."""

from pathlib import Path

from torch import Tensor

from asr.config import Config
from asr.models.base import with_new_classes
from asr.models.registry import model_entry
from asr.runs.weights import read_preferred, weights_path
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.system.system import System
from asr.text import Preprocessor


def system_from(source: Path, config: Config, preprocessor: Preprocessor) -> System:
    """`source` is a run folder, or the model's file in one."""
    folder, best = (source.parent, source.suffix == ".best") if source.is_file() else (source, True)
    if not any(weights_path(folder, best=is_best).exists() for is_best in (False, True)):
        raise InputError(f"--init_from: {folder} has no model.checkpoint. Give a run folder.")
    theirs, origin = read_preferred(folder, best)
    system = System(config, preprocessor)
    ours = system.state_dict()
    fitting = {k: theirs[k] for k in ours if k in theirs and theirs[k].shape == ours[k].shape}
    old = (
        Preprocessor.load(folder).tokens if (folder / "text.json").exists() else preprocessor.tokens
    )
    if old != preprocessor.tokens:
        # Another alphabet of the same size fits by shape, and would mean the wrong letters.
        per_class = _per_class(ours, system.criterion.num_outputs)
        fitting = {name: tensor for name, tensor in fitting.items() if name not in per_class}
        if model_entry(config).published_tokens():
            fitting |= _with_more_tokens(
                {k: theirs[k] for k in per_class if k in theirs}, old, preprocessor, ours
            )
    if not fitting:
        raise InputError(f"--init_from: no tensor of {origin} fits this model. Use its model keys.")

    fresh = [name for name in ours if name not in fitting]
    if fresh and model_entry(config).raw_audio():  # Some of them may be the pretrained model's.
        system = System(config, preprocessor, download=True)
    system.load_state_dict(fitting, strict=False)
    log.info(f"Took {len(fitting)} of {len(ours)} tensors from {origin}.")
    if fresh:
        log.info(f"These start afresh: {shortlist(fresh, 100)}.")
    if unused := [name for name in theirs if name not in ours]:
        log.info(f"These have no place here: {shortlist(unused, 100)}.")
    return system


def _per_class(weights: dict[str, Tensor], num_classes: int) -> list[str]:
    """The criterion's tensors, the last layer's, and those that read its predictions."""
    outputs = [
        k for k, v in weights.items() if k.startswith("model.") and v.shape[:1] == (num_classes,)
    ]
    layers = ("criterion.", *(name.rpartition(".")[0] + "." for name in outputs[-1:]))
    return [name for name in weights if name.startswith(layers) or ".conditioning." in name]


def _with_more_tokens(
    head: dict[str, Tensor], old: list[str], preprocessor: Preprocessor, ours: dict[str, Tensor]
) -> dict[str, Tensor]:
    """A kept head's rows, each at its token's new place, if the token is still there."""
    index = preprocessor.tokens_to_index
    kept = [row for row, token in enumerate(old) if token in index]
    places = [index[old[row]] for row in kept]
    return {
        name: with_new_classes(rows[[*kept, -1]], places, len(ours[name]))
        for name, rows in head.items()
        if rows.shape == (len(old) + 1, *ours[name].shape[1:])
    }
