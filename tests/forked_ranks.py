"""Ranks that are forked from a server, which imports PyTorch once for all tests.

They are real processes that get their job by pickle, as spawned ranks do. `Project.started` runs
the launcher as it is, for the tests in which a process's start or end is the point.
"""

import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from types import SimpleNamespace

from asr.support.processes import STOP_SIGNALS

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "transformers.models.wav2vec2.modeling_wav2vec2",
        "asr.training.job",
        "asr.evaluation.job",
        "asr.criteria.kernels.cpu",
        "asr.models.kernels.cpu",
        "asr.distributed.launcher",
        "asr.curation.labelling",
    ]
)


def spawn(be_child, arguments, num_ranks, _join):
    """In the place of `torch.multiprocessing.spawn`, as the launcher calls it."""
    job, cluster, _launcher = arguments
    streams = [Connection(os.dup(descriptor)) for descriptor in (1, 2)]
    ranks = [
        SERVER.Process(target=_run, args=(be_child, rank, job, cluster, dict(os.environ), streams))
        for rank in range(num_ranks)
    ]
    for process in ranks:
        process.start()
    return SimpleNamespace(processes=ranks)


def _run(be_child, rank, job, cluster, environment, streams):
    """Take over what a spawned rank would inherit from the test."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, stream in enumerate(streams, 1):
        os.dup2(stream.fileno(), descriptor)
    be_child(rank, job, cluster, os.getppid())
