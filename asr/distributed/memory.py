"""How much memory a rank has and uses, in bytes: a GPU's, or on a CPU the machine's."""

import contextlib
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from asr.data.batching.batch import Batch
from asr.support.errors import InputError, RunError

# The rest is for fragmentation, for NCCL's buffers, and on a CPU for oneDNN's code and the system.
_USABLE_ON_GPU, _USABLE_ON_CPU = 0.85, 0.5
# A container's limit and use, in the two versions of control groups.
_CONTROL_GROUPS = [
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
]


def room(device: torch.device, num_ranks: int) -> float:
    """What this rank can safely take on top of what it has, if so many share the device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return _USABLE_ON_GPU * torch.cuda.mem_get_info(device)[0] / num_ranks
    free = _kernel_figure("meminfo", "MemAvailable")
    for names in _CONTROL_GROUPS:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or its limit is "max".
            limit, used = (int(Path("/sys/fs/cgroup", name).read_bytes()) for name in names)
            free = min(free, limit - used)
    return _USABLE_ON_CPU * free / num_ranks


def in_use(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(device)
    return _kernel_figure("self/status", "VmRSS")


def start_measuring(device: torch.device) -> None:
    """A process's peak cannot be reset, so on a CPU `peak` errs on the high side."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def peak(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return _kernel_figure("self/status", "VmHWM")


def peak_mb(device: torch.device) -> float:
    """Of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most / (2**20 if sys.platform == "darwin" else 2**10)


def is_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    texts = ("can't allocate memory", "bad_alloc", "CUDA error: out of memory", "_ALLOC_FAILED")
    return known or any(text in str(error) for text in texts)


@contextlib.contextmanager
def explaining_memory(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"Out of memory on a batch of {len(batch.ids)} utterances, "
            f"{batch.padded_seconds:.1f} s of padded audio. Set optim.max_seconds_per_rank to "
            f"{batch.padded_seconds / 2:.0f} or to auto, and continue with --restore: the global "
            "batch stays the same. For one very long utterance, lower data.max_duration."
        ) from None


def _kernel_figure(file: str, name: str) -> int:
    if sys.platform != "linux":
        raise InputError('optim.max_seconds_per_rank "auto" needs a GPU or Linux. Give a number.')
    figures = dict(
        line.split(":", 1) for line in Path("/proc", file).read_text(encoding="utf-8").splitlines()
    )
    return 1024 * int(figures[name].split()[0])
