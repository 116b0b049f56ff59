"""Stored weights mean what they meant. `emissions.json` names the commit that gave each value."""

import numpy as np
import pytest
import torch

from asr.runs import checkpoints
from asr.runs.run import load_config
from asr.tasks.building import build_task
from asr.text import Preprocessor
from tests.helpers import ROOT, read_json

FIXTURES = ROOT / "tests/fixtures"
PINNED = read_json(FIXTURES / "emissions.json")
TIME = np.arange(3200)
CHIRP_AND_NOISE = 0.3 * np.sin(TIME**2 / 2500) + 0.05 * np.sin(TIME**3 % 1009)


def test_every_stored_run_is_pinned():
    runs = {str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob("checkpoints")}
    # The runs with a head have no emissions, so test_released.py pins their validation losses.
    assert runs == PINNED.keys() | {"task-head-1", "published-transducer-1", "whisper-1"}


@pytest.mark.parametrize("name", PINNED)
@torch.no_grad()
def test_a_stored_run_gives_the_emissions_and_loss_that_its_release_gave(name):
    run = FIXTURES / name
    config = load_config(run / "config.json")
    if config.model_type == "pretrained":
        pytest.importorskip("transformers")
    task = build_task(config, Preprocessor.load(run)).eval()
    task.load_state_dict(checkpoints.load(next(run.glob("checkpoints/*")))["weights"])
    features = task.frontend.utterance_features(CHIRP_AND_NOISE.astype(np.float32))[None]
    emissions, lengths = task.model(features, torch.tensor(features.shape[2:]))
    np.testing.assert_allclose(emissions[0], PINNED[name]["emissions"], atol=5e-5)
    loss = task.criterion(emissions, [torch.tensor([0, 1])], lengths)
    assert loss.item() == pytest.approx(PINNED[name]["loss"], abs=1e-4)
