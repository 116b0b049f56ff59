"""Load a finished system from its run folder."""

from pathlib import Path

import torch

from asr.config import Config
from asr.runs.weights import load_weights, read_preferred
from asr.system import components
from asr.system.system import System
from asr.text import Preprocessor


def load_system(folder: Path, config: Config, best: bool) -> tuple[System, Preprocessor]:
    """On the host, in evaluation mode. Only a folder from gtn_applications needs its corpus."""
    weights, origin = read_preferred(folder, best)
    if (folder / "text.json").exists():
        preprocessor = Preprocessor.load(folder)
    else:
        preprocessor = components.open_data(config).preprocessor
    with torch.random.fork_rng([]):  # Building it seeds the generator, which is the caller's.
        system = System(config, preprocessor)
    load_weights(system, weights, origin)
    return system.eval(), preprocessor
