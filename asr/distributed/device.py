"""All that differs between a CPU rank and a GPU rank."""

import contextlib
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

Mark = float | torch.cuda.Event


def claim(use_cuda: bool, local_rank: int, cores: float) -> torch.device:
    """This rank's device. `cores` is its share of the machine's."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1 if use_cuda else max(int(cores), 1))
    if use_cuda:
        # A scheduler may show each rank only its own GPU.
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        make_current(device)
        return device
    # oneDNN generates code for each layer and shape, and by default keeps too few for an epoch.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "8192")
    return torch.device("cpu")


def make_current(device: torch.device) -> None:
    """Each thread that touches a GPU must call this, or it opens a context on GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextlib.contextmanager
def using_tf32(allowed: bool) -> Iterator[None]:
    libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    with contextlib.ExitStack() as restoring:
        for library in libraries:
            restoring.callback(setattr, library, "allow_tf32", library.allow_tf32)
            library.allow_tf32 = allowed
        yield


@contextlib.contextmanager
def debugging(deterministic: bool, detect_anomaly: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at first use.
        torch.use_deterministic_algorithms(True)
    try:
        with torch.autograd.set_detect_anomaly(detect_anomaly):
            yield
    finally:
        if deterministic:
            torch.use_deterministic_algorithms(before)


def default_workers(device: torch.device, cores: float) -> int:
    """On a CPU, loader processes would only take cores from the model."""
    return 0 if device.type == "cpu" else min(max(int(cores) - 1, 1), 8)


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # Emulated bf16 is several times slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def mark(device: torch.device) -> Mark:
    """The moment at which the device gets here. Taking it never waits."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event


def has_reached(moment: Mark) -> bool:
    """Asking never waits."""
    return isinstance(moment, float) or moment.query()


def wait_for(moment: Mark) -> None:
    if not isinstance(moment, float):
        moment.synchronize()


def milliseconds(start: Mark, end: Mark) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return 1e3 * (end - start)
    assert not isinstance(start, float) and not isinstance(end, float)
    end.synchronize()
    return start.elapsed_time(end)


class HostCopy:
    """Starts copying tensors to pinned memory, and waits only when they are asked for."""

    def __init__(self, **tensors: Tensor) -> None:
        self._tensors = {
            name: tensor.detach().to("cpu", non_blocking=True) for name, tensor in tensors.items()
        }
        self._done = mark(next(iter(tensors.values())).device)

    def get(self) -> dict[str, ndarray]:
        wait_for(self._done)
        return {name: tensor.numpy() for name, tensor in self._tensors.items()}


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text(encoding="utf-8").splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
