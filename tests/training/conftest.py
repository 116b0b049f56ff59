import contextlib
from dataclasses import replace

import pytest

from asr.data.epochs import plan_updates
from asr.distributed.cluster import Cluster
from asr.distributed.group import Group
from asr.runs.run import Run, load_config
from asr.training import job
from asr.training.start import TrainingOptions, prepare


@pytest.fixture
def assemble(project):
    """A trainer, and the micro-batches of each of its first epoch's updates."""

    def assemble(*overrides, use_cuda=False):
        run = Run(project.folder / "run", load_config(project.config, overrides))
        options, group = TrainingOptions("overwrite"), Group(Cluster(use_cuda=use_cuda))
        with contextlib.ExitStack() as stack:
            prepared, data = prepare(run, options, group, stack)
            trainer = job.assemble(prepared, data, options, [], group)
        trainer.optimizer.set_rate(1)
        updates = replace(plan_updates(data, run.config, 0), pack=trainer.system.pack)
        return trainer, [updates[number] for number in range(len(updates))]

    return assemble
