import math
import random
import re

import pytest
import torch
from graph_double import as_on_a_gpu

from asr.distributed import memory
from asr.tasks.task import Task
from asr.training import sizing
from asr.training.sizing import largest_fit
from tests.helpers import CONFORMER

AUTO = ["optim.max_seconds_per_rank=auto", "optim.batch_size=17"]


@pytest.mark.parametrize("seed", range(30))
def test_the_search_ends_just_below_what_fits_and_never_goes_far_beyond(seed):
    rng, needs = random.Random(seed), []
    fixed, slope, ceiling = rng.uniform(0, 30), rng.uniform(0.01, 2), rng.uniform(10, 5000)
    breaks_at = rng.choice([math.inf, rng.uniform(60, 100)])  # Another program may hold memory.

    def trial(seconds):
        needs.append(fixed + slope * seconds)
        return needs[-1] if needs[-1] <= breaks_at else math.inf

    found = largest_fit(trial, 10, ceiling, room=100)
    best = min((min(breaks_at, 100) - fixed) / slope, ceiling)
    assert 0.93 * best <= found <= best and max(needs) <= 100 + 1e-9 and len(needs) < 20


@pytest.fixture
def small_device(monkeypatch):
    """Passes of more than `seconds` of padded audio run out of memory."""
    forward = Task.forward

    def limited(task, batch, *phase):
        if batch.padded_seconds > limited.seconds:
            raise torch.OutOfMemoryError("out of memory")
        return forward(task, batch, *phase)

    limited.seconds = 6
    monkeypatch.setattr(Task, "forward", limited)
    monkeypatch.setattr(memory, "peak", memory.in_use)
    return limited


@pytest.mark.parametrize("model", [[], CONFORMER])
def test_auto_finds_what_fits_and_changes_no_weight_even_with_dropout(project, small_device, model):
    assert "Out of memory" in project.train(*model, *AUTO[1:], run="whole", status=1)
    output = project.train(*model, *AUTO)
    limit = re.search(r"max_seconds_per_rank is (\d+) s, the most that fits", output)
    assert 4 <= int(limit[1]) <= 6
    assert '"max_seconds_per_rank": "auto"' in (project.folder / "run/config.json").read_text(
        encoding="utf-8"
    )
    project.call("evaluate", "--checkpoint_path", project.folder / "run", "--split", "train")

    small_device.seconds = math.inf
    assert "each rank's whole share" in project.train(*model, *AUTO, run="roomy")
    project.assert_same_weights("run", "roomy", 1e-5)
    assert [epoch["updates"] for epoch in project.epochs()] == [1, 2]


def test_auto_leaves_room_for_the_pool_of_the_graphs(project, monkeypatch):
    rooms = []
    monkeypatch.setattr(memory, "room", lambda *_: 10e9)
    monkeypatch.setattr(sizing, "largest_fit", lambda *limits: rooms.append(limits[-1]) or 99)
    with as_on_a_gpu():
        for run, key in enumerate(["false", "true"]):
            project.train(*AUTO, "optim.max_steps=1", f"optim.cuda_graphs={key}", run=f"run{run}")
    assert rooms == pytest.approx([10e9, 4e9], rel=0.01)


def test_a_device_too_small_for_one_utterance_is_explained(project, small_device):
    small_device.seconds = 1
    assert "does not fit the memory of cpu. Lower data.max_duration" in project.train(
        *AUTO, status=2
    )


@pytest.mark.parametrize("value", ["Auto", "0", "-3"])
def test_another_word_is_refused_once(project, value):
    output = project.train(f"optim.max_seconds_per_rank={value}", status=2)
    assert output.count("optim.max_seconds_per_rank") == 1 and 'or "auto"' in output
