from dataclasses import replace

import pytest

from asr.data.epochs import plan_updates
from asr.distributed.cluster import Cluster
from asr.distributed.group import Group
from asr.distributed.signals import StopRequest
from asr.system.config import load_config
from asr.training.job import TrainingJob, TrainingOptions


@pytest.fixture
def assemble(project):
    """A trainer, and the micro-batches of each of its first epoch's updates."""

    def assemble(*overrides, use_cuda=False):
        job = TrainingJob(
            load_config(project.config, overrides),
            project.folder / "run",
            TrainingOptions("overwrite"),
        )
        with job.prepared():
            trainer = job.assemble(Group(Cluster(use_cuda=use_cuda)), StopRequest())
        trainer.optimizer.set_rate(1)
        updates = replace(plan_updates(job.data, job.config, 0), pack=trainer.system.pack)
        return trainer, [updates[number] for number in range(len(updates))]

    return assemble
