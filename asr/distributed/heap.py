"""Keep a CPU rank's freed memory for its next step, but not much more than a step needs."""

import ctypes
import mmap
import sys
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# The step after a trim pays its page faults again, so this much growth is let be.
_SPARE_SHARE, _SPARE_BYTES = 0.25, 2**29


class Heap:
    """glibc's. It is left alone on a GPU rank, on other systems, and in a job that never trims."""

    def __init__(self, device: torch.device) -> None:
        self._libc = ctypes.CDLL(None) if device.type == "cpu" and sys.platform == "linux" else None
        self._needed = 0  # The most that the rank has held one step after a trim.
        self._is_trimmed = True

    def trim_if_grown(self) -> None:
        """Call it between steps.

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


def give_back() -> None:
    """For a process that goes on after its job: glibc's own limits again, and the free memory."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**17)
        libc.malloc_trim(0)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
