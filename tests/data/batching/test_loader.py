"""The loader's workers, and what reaches the rank through them."""

import contextlib
import errno
import multiprocessing

import numpy as np
import pytest
import torch

from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.data.batching.loader import Loader, update_refs
from asr.data.batching.worker import Worker
from asr.data.epochs import plan_updates
from asr.data.features.frontend import LogMel
from asr.runs.run import load_config

CPU = torch.device("cpu")


def children():
    return {process.pid for process in multiprocessing.active_children()}


@pytest.mark.parametrize(
    ("speeds", "forks"),
    [([1.0], True), ([0.9, 1.1], True), pytest.param([1.0], False, marks=pytest.mark.slow)],
)
def test_workers_give_the_ranks_own_batches_over_epochs_and_after_an_interruption(
    corpus, open_data, project, monkeypatch, speeds, forks
):
    monkeypatch.setattr("asr.data.batching.worker.FORKS", forks)
    data, config = open_data(corpus, augment={"speeds": speeds}), load_config(project.config)
    epochs = [plan_updates(data, config, epoch) for epoch in range(3)]
    others = children()
    wanted = [updates[number][0] for updates, number in update_refs(epochs, first=2)]
    with contextlib.closing(Loader(epochs[0], 3 if forks else 1, CPU)) as loader:
        with contextlib.closing(loader.load(update_refs(epochs[::-1]))) as abandoned:
            next(abandoned)
        found = [batch for (batch,) in loader.load(update_refs(epochs, first=2))]
    assert len(found) == 3 * 5 - 2 and children() <= others
    for batch, expected in zip(found, wanted):
        assert batch.inputs.dtype == (torch.int16 if speeds == [1.0] else torch.float32)
        assert batch.ids == expected.ids and batch.masks.equal(expected.masks)
        assert batch.features(data.frontend, CPU).equal(expected.features(data.frontend, CPU))


def test_a_worker_that_cannot_start_leaves_none_of_the_others_running(
    corpus, open_data, project, monkeypatch
):
    updates = plan_updates(open_data(corpus), load_config(project.config), 0)
    others, started = children(), []

    def start_two(updates):
        if len(started) == 2:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        started.append(Worker(updates))
        return started[-1]

    monkeypatch.setattr("asr.data.batching.loader.Worker", start_two)
    with pytest.raises(OSError, match="Cannot allocate"):
        Loader(updates, 3, CPU)
    left = children() - others
    for worker in started:
        worker.kill()  # Otherwise a failure here would keep pytest from exiting.
    assert len(started) == 2 and not left


@pytest.mark.parametrize(
    ("odd_sample", "narrows"),
    [
        (-1.0, True),
        (32767 / 32768, True),
        (1.0, False),
        (2.0**-16, False),
        (2.0, False),
        (1e30, False),
    ],
)
def test_samples_travel_in_16_bits_only_if_none_of_them_changes(odd_sample, narrows):
    frontend, rng = LogMel(8, 16000), np.random.default_rng(0)
    rows = [(rng.integers(-999, 999, size) / 32768).astype(np.float32) for size in (800, 1700)]
    rows[1][1000] = odd_sample
    examples = [
        Example(inputs=frontend.prepare(row), num_frames=frontend.num_frames(len(row)))
        for row in rows
    ]
    compact, plain = Batch(examples, frontend, compact=True), Batch(examples, frontend)
    assert (compact.inputs / (32768 if narrows else 1)).equal(plain.inputs)
    assert compact.inputs.element_size() == (2 if narrows else 4)


def test_a_run_starts_its_workers_once_and_leaves_none_behind(project):
    spy = (
        "print('workers', *sorted(p.pid for p in __import__('multiprocessing').active_children()))"
    )
    others = children()
    settings = ["data.num_workers=2", "optim.epochs=3", "evaluation.every_steps=3"]
    output = project.train(project.callback("on_epoch_end", spy), *settings)
    lines = [line.split()[1:] for line in output.splitlines() if line.startswith("workers")]
    seen = [set(map(int, pids)) - others for pids in lines]
    assert len(seen) == 3 and len(seen[0]) == 2 and seen[0] == seen[1] == seen[2]
    assert children() <= others
    project.train(*settings[1:], run="alone")
    project.assert_same_weights("run", "alone")
