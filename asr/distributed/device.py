"""Handle all that differs between a CPU rank and a GPU rank."""

import collections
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

from asr.data.batching.batch import Batch

Mark = float | torch.cuda.Event

_MAX_WORKERS = 48  # Enough for well over 20,000 times real time on Opus, the slowest format.
_MAX_READERS = 16  # More would only wait for the interpreter's lock.
_TINY_PARAMETERS = 500_000
_PASSES_AHEAD = 2  # Each pass that the host has queued holds a batch in the device's memory.


def claim(use_cuda: bool, local_rank: int, cores: float) -> torch.device:
    """Set up this rank's device and threads. `cores` is its share of the machine's cores."""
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
    """Select the GPU for this thread, which would otherwise open a context on GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextlib.contextmanager
def using_tf32(allowed: bool) -> Iterator[None]:
    """Set TF32 in the way that the caller has, since PyTorch raises if its two ways disagree."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    with contextlib.ExitStack() as restoring:

        def change(owner: Any, name: str, value: object) -> None:
            restoring.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for library, operators in [(matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])]:
            try:
                if library.allow_tf32 == allowed:
                    continue
            except RuntimeError:  # The caller has set `fp32_precision`.
                for operator in operators:
                    change(operator, "fp32_precision", "tf32" if allowed else "ieee")
            else:
                for operator in operators:  # Putting `allow_tf32` back would leave these changed.
                    change(operator, "fp32_precision", operator.fp32_precision)
                change(library, "allow_tf32", allowed)
        yield


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """PyTorch prefers it on an H100, but it takes seconds to compile for each shape and thread."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


@contextlib.contextmanager
def debugging(deterministic: bool, detect_anomaly: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    with torch.autograd.set_detect_anomaly(detect_anomaly), contextlib.ExitStack() as restoring:
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read at first use.
            torch.use_deterministic_algorithms(True)
            restoring.callback(torch.use_deterministic_algorithms, before)
        yield


def default_workers(device: torch.device, cores: float) -> int:
    """Choose the number of loader processes. On a CPU they would only take the model's cores."""
    return 0 if device.type == "cpu" else min(max(int(cores) - 1, 1), _MAX_WORKERS)


def reader_threads(device: torch.device, cores: float) -> int:
    """Choose how many threads decode audio ahead of a model. They sleep while it is behind."""
    return min(max(int(cores), 1), 4 if device.type == "cpu" else _MAX_READERS)


def limit_threads_for_tiny_model(device: torch.device, num_parameters: int) -> None:
    """Halve a tiny model's threads, which would otherwise wait for its audio to be decoded."""
    if device.type == "cpu" and num_parameters < _TINY_PARAMETERS:
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))


def pads_to_few_shapes(device: torch.device, dtype: torch.dtype) -> bool:
    """Return True where a new shape costs: a GPU plans it, and a bf16 CPU keeps MBs of code."""
    return device.type == "cuda" or dtype == torch.bfloat16


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # Emulated bf16 is several times slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def mark(device: torch.device) -> Mark:
    """Mark the moment at which the device reaches this point, without waiting for it."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event


def wait_for(moment: Mark) -> None:
    if not isinstance(moment, float):
        moment.synchronize()


def milliseconds(start: Mark, end: Mark) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return 1e3 * (end - start)
    assert not isinstance(start, float) and not isinstance(end, float)
    end.synchronize()
    return start.elapsed_time(end)


class Uploader:
    """Moves batches to a GPU on a stream of their own, while it computes the pass before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._passes: collections.deque[Mark] = collections.deque()

    def __call__(self, batch: Batch) -> Batch:
        if self._stream is None:
            return batch.to(self._device)
        self._passes.append(mark(self._device))
        if len(self._passes) > _PASSES_AHEAD:
            wait_for(self._passes.popleft())
        with torch.cuda.stream(self._stream):
            moved = batch.to(self._device)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        for tensor in moved.tensors():
            tensor.record_stream(computing)
        return moved


def copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to the host. A GPU's go to pinned memory, and are waited for once."""
    copies = _start_copies(tensors)
    for device in {tensor.device for tensor in tensors.values()}:
        wait_for(mark(device))
    return copies


def _start_copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", non_blocking=True, copy=True)
        for name, tensor in tensors.items()
    }


class HostCopy:
    """Starts copying tensors to pinned memory, and waits only when they are asked for."""

    def __init__(self, **tensors: Tensor) -> None:
        self._tensors = _start_copies(tensors)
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
