"""A checkpoint holds the state of its own update, however long it takes to write."""

import time

import torch

from asr.runs import checkpoints
from asr.runs.folder import RunFolder
from asr.training.callbacks import saver

SETTINGS = ["optim.optimizer=adamw", "optim.max_steps=3", "checkpoint.every_steps=1"]


def test_a_write_in_the_background_has_the_state_of_one_that_is_waited_for(project, monkeypatch):
    save = checkpoints.save

    def late(*arguments):
        time.sleep(0.3)  # The next update is made meanwhile.
        save(*arguments)

    monkeypatch.setattr(checkpoints, "save", late)
    moments = []
    for run, limit in [("background", 2**40), ("waited", 0)]:
        monkeypatch.setattr(saver, "_LARGE_BYTES", limit)
        project.train(*SETTINGS, "checkpoint.keep=3", run=run)
        paths = checkpoints.newest_first(RunFolder(project.folder / run))
        moments.append([checkpoints.load(path)["optimizer"]["first_moment"] for path in paths])
    assert len(moments[0]) == 3
    torch.testing.assert_close(*moments, rtol=0, atol=0)


def test_a_cpu_rank_takes_its_optimisers_state_without_a_copy(assemble):
    trainer, _ = assemble("optim.optimizer=adamw")
    first, second = (trainer.optimizer.state_dict()["first_moment"] for _ in range(2))
    assert first and all(first[name].data_ptr() == second[name].data_ptr() for name in first)
