"""A job inside someone else's program: its arguments, and leaving that program as it was."""

import argparse
import contextlib
import logging
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from asr.distributed import heap
from asr.distributed.cluster import Cluster
from asr.support.errors import InputError
from asr.support.log import logging_to_console
from asr.support.native.jit import keeping_threads


def cluster_of(world_size: int | None, disable_cuda: bool, timeout: float) -> Cluster:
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
    return replace(Cluster.from_flags(flags), is_called=True)


@contextlib.contextmanager
def as_a_guest() -> Iterator[None]:
    """Log as the commands do, and afterwards undo all that a job sets for a whole process."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as undoing:
        undoing.enter_context(logging_to_console())
        undoing.enter_context(keeping_threads())
        undoing.enter_context(_keeping_transformers_log())
        undoing.enter_context(torch.random.fork_rng(gpus))
        undoing.enter_context(torch.enable_grad())
        undoing.callback(random.setstate, random.getstate())
        undoing.callback(np.random.set_state, np.random.get_state())
        undoing.callback(_remove_variables_beyond, set(os.environ))
        undoing.callback(heap.give_back)
        if gpus:
            undoing.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield


def _remove_variables_beyond(names: set[str]) -> None:
    for name in os.environ.keys() - names:
        del os.environ[name]


@contextlib.contextmanager
def _keeping_transformers_log() -> Iterator[None]:
    """Loading a pretrained model quietens that library, which may be imported only then."""
    module = sys.modules.get("transformers.utils.logging")
    level = module.get_verbosity() if module else logging.WARNING
    has_bars = module.is_progress_bar_enabled() if module else True
    try:
        yield
    finally:
        if module := sys.modules.get("transformers.utils.logging"):
            module.set_verbosity(level)
            if has_bars and not module.is_progress_bar_enabled():
                module.enable_progress_bar()
