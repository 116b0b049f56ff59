"""Run a job on its ranks: in this process, in processes of our own, or under torchrun or srun."""

import contextlib
import logging
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.process import BaseProcess
from typing import NoReturn, Protocol

import torch.distributed as dist
import torch.multiprocessing

from asr.distributed import rendezvous
from asr.distributed.cluster import Cluster, is_under_torchrun
from asr.distributed.failure import Failure
from asr.distributed.group import Group
from asr.distributed.signals import Stopped, StopRequest
from asr.support.errors import RunError
from asr.support.log import log, log_to_console
from asr.support.processes import STOP_SIGNALS, die_with_parent


class Job(Protocol):
    def prepared(self) -> contextlib.AbstractContextManager[None]:
        """Check the input and take the run folder, in one process. The job is then pickled."""

    def run(self, group: Group, stop: StopRequest) -> None: ...


def launch(job: Job, cluster: Cluster) -> int:
    """Return the exit status."""
    if cluster.rank is not None and (cluster.size > 1 or is_under_torchrun()):
        _be_rank(job, cluster)
    with job.prepared():
        if cluster.size > 1:
            return _spawn(job, cluster)
        stop = StopRequest()
        with stop.listening(impatient=True):
            return _run(job, Group(cluster), stop)


def _run(job: Job, group: Group, stop: StopRequest) -> int:
    try:
        job.run(group, stop)
    except Stopped as stopped:
        return stopped.status
    return 0


def _spawn(job: Job, cluster: Cluster) -> int:
    store, cluster = rendezvous.host_store(replace(cluster, has_launcher=True))
    ranks: list[BaseProcess] = []

    def forward(number: int) -> None:
        for process in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid or os.getpid(), number)

    # The ranks inherit blocked signals, and so get those sent early once they can handle them.
    # Starting the tracker unblocks signals, so that comes first.
    multiprocessing.resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    stop = StopRequest()
    try:
        arguments = (job, cluster, os.getpid())
        ranks += torch.multiprocessing.spawn(_be_child, arguments, cluster.size, False).processes
        with stop.listening(impatient=True, forward=forward):
            return _supervise(ranks, store)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()


def _supervise(ranks: Sequence[BaseProcess], store: dist.Store) -> int:
    """Wait until all ranks have ended well, or one has not."""
    orderly = {None, 0, *(128 + number for number in STOP_SIGNALS)}
    while True:
        statuses = [process.exitcode for process in ranks]
        if not orderly.issuperset(statuses):
            break
        if None not in statuses:
            return max(status or 0 for status in statuses)
        # Loader workers inherit a rank's sentinel and may keep it open, so this also polls.
        running = [rank.sentinel for rank, status in zip(ranks, statuses) if status is None]
        multiprocessing.connection.wait(running, timeout=0.2)

    failure = Failure.first(store)
    if failure and not failure.secondary:
        raise failure.as_error()
    for process in ranks:
        process.join(0.5 / len(ranks))
    # A rank that lost contact with another exits with 1, so any other status is the cause.
    failed = [(p.exitcode, rank) for rank, p in enumerate(ranks) if p.exitcode not in orderly]
    status, rank = min(failed, key=lambda pair: pair[0] == 1)
    assert status is not None
    if status == 1 and failure:
        raise failure.as_error()
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
    raise RunError(f"rank {rank} {how}, so the job stops.{hint} Continue it with --restore.")


def _be_child(rank: int, job: Job, cluster: Cluster, launcher: int) -> NoReturn:
    die_with_parent(launcher)
    log_to_console()
    if sys.platform == "linux":  # All ranks are on this machine.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    _be_rank(job, replace(cluster, rank=rank, local_rank=rank))


def _be_rank(job: Job, cluster: Cluster) -> NoReturn:
    assert cluster.rank is not None
    if cluster.rank:
        log.setLevel(logging.CRITICAL)
    if is_under_torchrun():
        die_with_parent(os.getppid())
    store, stop = None, StopRequest()
    with contextlib.ExitStack() as stack:
        try:
            # Our launcher passes on a Ctrl-C that the terminal has already sent to every rank.
            stack.enter_context(stop.listening(impatient=not cluster.has_launcher))
            meet = rendezvous.connect_to_launcher if cluster.has_launcher else rendezvous.meet
            store = meet(cluster)
            group = Group(cluster, store)
            if not cluster.has_launcher:
                if cluster.rank == 0:
                    stack.enter_context(job.prepared())
                job = group.all_gather(job)[0]
            status = _run(job, group, stop)
            group.all_gather(None)  # A launcher that sees one rank end may kill the rest.
        except BaseException as error:
            failure = Failure.of(error, cluster.rank)
            failure.report(store, cluster.has_launcher)
            status = failure.status
        # Destructors of process groups can wait for ever on a rank that is gone.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
