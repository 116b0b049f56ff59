"""Run a job on its ranks. A job is a function of a group, which every rank calls.

One rank runs in this process. For more, our launcher starts processes and supervises them as
torchrun or srun would, and from there on a rank is the same under all three.
"""

import argparse
import contextlib
import json
import logging
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import pickle
import random
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch.distributed as dist
import torch.multiprocessing

from asr.distributed import memory, rendezvous
from asr.distributed.cluster import Cluster, is_under_torchrun
from asr.distributed.group import DataFault, Group, Stopped, StopRequest
from asr.distributed.watchdog import Failure
from asr.support.errors import InputError, RunError
from asr.support.log import log, log_to_console, logging_to_console
from asr.support.native.jit import restoring_thread_counts
from asr.support.processes import STOP_SIGNALS, die_with_parent

Job = Callable[[Group], Any]  # Rank 0's result must suit JSON.
_RESULT_KEY = "result"


def launch(job: Job, cluster: Cluster) -> Any:
    """Run a job, and return rank 0's result. A signal raises `Stopped`."""
    if cluster.rank is not None and (cluster.size > 1 or is_under_torchrun()):
        return _run_rank(job, cluster)
    if cluster.size > 1:
        return _start_ranks(job, cluster)
    group = Group(cluster)
    with group.stop.listening(impatient=True):
        return _run(job, group)


def launch_command(job: Job, args: argparse.Namespace, trains: bool = False) -> int:
    """Run a command's job on the ranks that its flags ask for, and return the exit status."""
    try:
        launch(job, Cluster.from_flags(args, trains))
    except Stopped as stopped:
        return stopped.status
    return 0


def cluster_for_call(
    world_size: int | None, disable_cuda: bool, timeout: float, trains: bool = False
) -> Cluster:
    """Return the cluster for a call from Python, whose process must go on afterwards."""
    if world_size is not None and not (isinstance(world_size, int) and world_size >= 1):
        raise InputError(f"world_size is {world_size!r}. Give a whole number of 1 or more.")
    if not timeout >= 1:
        raise InputError(f"timeout is {timeout!r}. Give the seconds, 1 or more.")
    flags = argparse.Namespace(
        world_size=world_size,
        disable_cuda=disable_cuda,
        timeout=timeout,
        dist_url=None,
        dist_backend=None,
    )
    return replace(Cluster.from_flags(flags, trains), is_called=True)


@contextlib.contextmanager
def restoring_process_state() -> Iterator[None]:
    """Log as the commands do, and afterwards undo all that a job sets for its whole process."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    mask, variables = signal.pthread_sigmask(signal.SIG_BLOCK, []), set(os.environ)
    with contextlib.ExitStack() as undoing:
        undoing.enter_context(logging_to_console())
        undoing.enter_context(restoring_thread_counts())
        undoing.enter_context(torch.random.fork_rng(gpus))
        undoing.enter_context(torch.enable_grad())
        undoing.callback(random.setstate, random.getstate())
        undoing.callback(np.random.set_state, np.random.get_state())
        undoing.callback(lambda: [os.environ.pop(name) for name in os.environ.keys() - variables])
        undoing.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        undoing.callback(memory.restore_heap)
        if gpus:
            undoing.callback(torch.cuda.set_device, torch.cuda.current_device())
        try:
            yield
        except Stopped as stopped:  # For another signal, a scheduler wants the program to end.
            raise KeyboardInterrupt if stopped.number == signal.SIGINT else stopped from None


def _run(job: Job, group: Group) -> Any:
    try:
        return job(group)
    except DataFault as fault:
        raise fault.error from None


def _start_ranks(job: Job, cluster: Cluster) -> Any:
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
    main = sys.modules["__main__"]
    try:
        # No other process could import a callback's class from a notebook, so it goes by value.
        arguments = (cloudpickle.dumps(job), replace(cluster, is_called=False), os.getpid())
        if cluster.is_called:  # Or each rank would run the caller's script, and this call, again.
            sys.modules["__main__"] = ModuleType("__main__")
        try:
            started = torch.multiprocessing.spawn(_run_child, arguments, cluster.size, False)
        finally:
            sys.modules["__main__"] = main
        ranks += started.processes
        with stop.listening(impatient=True, forward=forward):
            if status := _supervise(ranks, store):
                raise Stopped(status - 128)
        return json.loads(store.get(_RESULT_KEY))
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()


def _supervise(ranks: Sequence[BaseProcess], store: dist.Store) -> int:
    """Wait until all ranks have ended in order, and return the status. Raise if one fails."""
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


def _run_child(rank: int, job: bytes, cluster: Cluster, launcher: int) -> None:
    die_with_parent(launcher)
    log_to_console()
    if sys.platform == "linux":  # All ranks are on this machine.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    _run_rank(lambda group: pickle.loads(job)(group), replace(cluster, rank=rank, local_rank=rank))


def _run_rank(job: Job, cluster: Cluster) -> Any:
    """Take part in a job. Unless the process is a Python caller's, it ends here."""
    if is_under_torchrun() and not cluster.is_called:
        die_with_parent(os.getppid())
    if cluster.rank:
        log.setLevel(logging.CRITICAL)
    stop, store, result = StopRequest(cluster.is_called), None, None
    ending: Stopped | Failure | None = None
    # Our launcher passes on a Ctrl-C that the terminal has already sent to every rank.
    with stop.listening(impatient=not cluster.has_launcher):
        try:
            meet = rendezvous.connect_to_launcher if cluster.has_launcher else rendezvous.meet
            group = Group(cluster, store := meet(cluster), stop)
            try:
                result = _run(job, group)
            except Stopped as stopped:
                ending = stopped
            if cluster.has_launcher and group.rank == 0:
                store.set(_RESULT_KEY, json.dumps(result))
            result = group.all_gather(result)[0]  # A launcher that sees one end may kill the rest.
        except BaseException as error:
            if cluster.is_called and isinstance(error, KeyboardInterrupt):
                raise
            ending = Failure.of(error, cluster.rank or 0)
            ending.report(store, cluster.has_launcher or cluster.is_called)
        if not cluster.is_called:
            # Destructors of process groups can wait for ever on a rank that is gone.
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(ending.status if ending else 0)
    if isinstance(ending, Failure):
        raise ending.as_error()
    dist.destroy_process_group()
    if ending:
        raise ending
    return result
