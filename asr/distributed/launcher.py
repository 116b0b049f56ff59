"""Run a job on its ranks: in this process, in processes of our own, or under torchrun or srun."""

import contextlib
import logging
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.process import BaseProcess
from types import ModuleType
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
    if _is_started_by_others(cluster):
        _be_rank(job, cluster)
    with job.prepared():
        if cluster.size > 1:
            return _spawn(job, cluster)
        stop = StopRequest(cluster.is_called)
        with stop.listening(impatient=True):
            return _run(job, Group(cluster), stop)


def call(job: Job, cluster: Cluster) -> None:
    """`launch` for a program that goes on afterwards, on every rank if torchrun started it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        status = (
            _be_called_rank(job, cluster)
            if _is_started_by_others(cluster)
            else launch(job, cluster)
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status:  # A scheduler wants the whole program to end.
        raise SystemExit(status)


def _is_started_by_others(cluster: Cluster) -> bool:
    return cluster.rank is not None and (cluster.size > 1 or is_under_torchrun())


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
    stop = StopRequest(cluster.is_called)
    try:
        arguments = (job, replace(cluster, is_called=False), os.getpid())
        with _without_main() if cluster.is_called else contextlib.nullcontext():
            started = torch.multiprocessing.spawn(_be_child, arguments, cluster.size, False)
        ranks += started.processes
        with stop.listening(impatient=True, forward=forward):
            return _supervise(ranks, store)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """A spawned process would first run the caller's script again, and with it the call."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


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
    if is_under_torchrun():
        die_with_parent(os.getppid())
    with contextlib.ExitStack() as stack:
        ending = _take_part(job, cluster, stack)
        # Destructors of process groups can wait for ever on a rank that is gone.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(ending.status if isinstance(ending, Failure) else ending)


def _be_called_rank(job: Job, cluster: Cluster) -> int:
    with contextlib.ExitStack() as stack:
        if isinstance(ending := _take_part(job, cluster, stack), Failure):
            raise ending.as_error()
    dist.destroy_process_group()
    return ending


def _take_part(job: Job, cluster: Cluster, stack: contextlib.ExitStack) -> int | Failure:
    assert cluster.rank is not None
    if cluster.rank:
        log.setLevel(logging.CRITICAL)
    store, stop = None, StopRequest(cluster.is_called)
    try:
        # Our launcher passes on a Ctrl-C that the terminal has already sent to every rank.
        stack.enter_context(stop.listening(impatient=not cluster.has_launcher))
        meet = rendezvous.connect_to_launcher if cluster.has_launcher else rendezvous.meet
        store = meet(cluster)
        group = Group(cluster, store)
        if not cluster.has_launcher:
            if cluster.rank == 0:
                stack.enter_context(job.prepared())
            vars(job).update(vars(group.all_gather(job)[0]))
        status = _run(job, group, stop)
        group.all_gather(None)  # A launcher that sees one rank end may kill the rest.
    except BaseException as error:
        if cluster.is_called and isinstance(error, KeyboardInterrupt):
            raise
        failure = Failure.of(error, cluster.rank)
        failure.report(store, cluster.has_launcher or cluster.is_called)
        return failure
    return status
