"""A CPU rank gives back the memory that its steps do not need."""

import ctypes
import mmap
import subprocess
import sys

import pytest
import torch

from asr.distributed import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is glibc's heap")


def trims_of(monkeypatch, gigabytes, device="cpu"):
    """The steps after which free pages between blocks in use have gone back to the kernel."""
    libc, size, own = ctypes.CDLL(None), 2**16, memory.Heap(torch.device(device))
    libc.malloc.restype = ctypes.c_void_p

    def is_resident(block):
        flags, middle = ctypes.c_ubyte(), (block + size // 2) // mmap.PAGESIZE * mmap.PAGESIZE
        assert libc.mincore(ctypes.c_void_p(middle), 1, ctypes.byref(flags)) == 0
        return flags.value & 1

    def free(blocks):
        for block in blocks:
            libc.free(ctypes.c_void_p(block))

    for step, held in enumerate(gigabytes):
        monkeypatch.setattr(memory, "resident_bytes", lambda held=held: held * 2**30)
        blocks = sorted(ctypes.memset(libc.malloc(size), 1, size) for _ in range(100))
        free(blocks[::2])
        own.trim_if_grown()
        assert all(map(is_resident, blocks[1::2]))
        if sum(map(is_resident, blocks[::2])) < 25:
            yield step
        free(blocks[1::2])


@pytest.mark.parametrize(
    ("gigabytes", "trimmed_after"),
    [
        ([4, 4.4, 4.9, 4.9], []),
        ([0.5, 0.9, 0.9], []),
        ([4, 4.6, 5.2, 4, 4.6, 5.2], [2, 5]),
        ([2, 8, 8, 9, 9, 11], [1, 5]),
        ([8, 11, 2, 8, 9], [1]),
    ],
)
def test_only_growth_beyond_the_largest_step_is_trimmed(monkeypatch, gigabytes, trimmed_after):
    assert list(trims_of(monkeypatch, gigabytes)) == trimmed_after
    assert not list(trims_of(monkeypatch, gigabytes, "cuda"))


KEPT = """
import torch
from asr.distributed import memory

own = memory.Heap(torch.device("cpu"))
for _ in range(2):
    before = memory.resident_bytes()
    torch.ones(2**27, dtype=torch.uint8)
    print(memory.resident_bytes() - before > 2**26)
    own.trim_if_grown()
"""


@pytest.mark.slow
def test_freed_memory_is_kept_only_by_a_job_that_trims():
    result = subprocess.run([sys.executable, "-c", KEPT], capture_output=True, check=True)
    assert result.stdout.split() == [b"False", b"True"]
