"""Measure a rank's memory, on its GPU or on the machine, and keep a CPU rank's heap in bounds."""

import contextlib
import ctypes
import mmap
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
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# The step after a trim pays its page faults again, so this much growth is allowed.
_SPARE_SHARE, _SPARE_BYTES = 0.25, 2**29


def room(device: torch.device, num_ranks: int) -> float:
    """Return the further bytes that this rank can safely take, if `num_ranks` share the device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return _USABLE_ON_GPU * torch.cuda.mem_get_info(device)[0] / num_ranks
    free = _proc_bytes("meminfo", "MemAvailable")
    for names in _CONTROL_GROUPS:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or its limit is "max".
            limit, used = (int(Path("/sys/fs/cgroup", name).read_bytes()) for name in names)
            free = min(free, limit - used)
    return _USABLE_ON_CPU * free / num_ranks


def in_use(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(device)
    return _proc_bytes("self/status", "VmRSS")


def start_measuring(device: torch.device) -> None:
    """Reset a GPU's peak. A process's cannot be reset, so on a CPU `peak` errs on the high side."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def peak(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return _proc_bytes("self/status", "VmHWM")


def peak_mb(device: torch.device) -> float:
    """Return the peak megabytes of the tensors on a GPU, or of the whole process on a CPU."""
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


def _proc_bytes(file: str, name: str) -> int:
    if sys.platform != "linux":
        raise InputError('optim.max_seconds_per_rank "auto" needs a GPU or Linux. Give a number.')
    figures = dict(
        line.split(":", 1) for line in Path("/proc", file).read_text(encoding="utf-8").splitlines()
    )
    return 1024 * int(figures[name].split()[0])


class Heap:
    """Trims glibc's heap. It does nothing on a GPU rank, on other systems, or until it is used."""

    def __init__(self, device: torch.device) -> None:
        self._libc = ctypes.CDLL(None) if device.type == "cpu" and sys.platform == "linux" else None
        self._needed = 0  # The most that the rank has held one step after a trim.
        self._is_trimmed = True

    def trim_if_grown(self) -> None:
        """Return free memory to the kernel if the heap has grown. Call it between steps.

        Small blocks that outlive a step, such as a meter's or oneDNN's, split the free stretches.
        Large tensors then no longer fit them, and the heap grows with every batch.
        """
        if not self._libc:
            return
        if not self._needed:
            # By default each large tensor goes back to the kernel, and the next step pays a page
            # fault for every 4 kB of it.
            self._libc.mallopt(_M_MMAP_MAX, 0)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        held = resident_bytes()
        if self._is_trimmed:
            self._needed = max(self._needed, held)
        self._is_trimmed = held > self._needed + max(_SPARE_SHARE * self._needed, _SPARE_BYTES)
        if self._is_trimmed:
            self._libc.malloc_trim(0)


def restore_heap() -> None:
    """Restore glibc's own limits and release free memory, in a process that outlives its job."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**17)
        libc.malloc_trim(0)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
