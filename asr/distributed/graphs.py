"""Capture a GPU's work as CUDA graphs, cut wherever the host must act between them."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch
from torch.cuda import CUDAGraph

Action = Callable[[], object]
# Takes an action that no graph may hold, such as a collective. An eager step calls it at once.
Outside = Callable[[Action], object]

_LARGEST_SEGMENT = 2**31
_HEADROOM = 1.25  # For larger shapes to come, and for the gaps between tensors.
# A pass in a graph and an eager pass each need memory of their own.
MEMORY_FACTOR = 2 * _HEADROOM


class Pool:
    """One GPU's graphs. They run one at a time, so they all share the same working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.clear()

    def clear(self) -> None:
        """Start a new pool. The memory of the old one is free once its graphs are dropped."""
        self._handle = torch.cuda.graph_pool_handle()
        self._reserving: list[object] = []  # A pool lives only as long as one of its graphs.
        self._reserved = 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[Callable[[], int]]:
        """Yield a function that gives the bytes which the eager work in this block has needed."""
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved(self._device)
        yield lambda: torch.cuda.memory_reserved(self._device) - before

    def has_room(self, num_bytes: float) -> bool:
        """Return True if an eager pass of this size fits beside the pool."""
        if torch.cuda.mem_get_info(self._device)[0] < _HEADROOM * num_bytes:
            torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0] >= _HEADROOM * num_bytes

    def reserve(self, num_bytes: int) -> bool:
        """Grow the pool for a pass of this size, if that leaves room for an eager one.

        Left alone, each tensor would get a segment of its own size, which is of no use to a larger
        shape, and the pool would grow with every graph. Large segments serve all shapes.
        """
        if num_bytes <= self._reserved:
            return True
        new_size = int(_HEADROOM * num_bytes)
        if not self.has_room(num_bytes + (new_size - self._reserved) / _HEADROOM):
            return False
        count = -(-new_size // _LARGEST_SEGMENT)
        size = _LARGEST_SEGMENT if count > 1 else new_size
        with (recording := Recording(self)).capturing():
            segments = [
                torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(count)
            ]
            del segments
        self._reserving += recording.pieces
        self._reserved = count * size
        return True

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Prepare the stream and the device for calls of `begin` and `end` in this block."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # During a capture, cached memory cannot be given back.
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.cuda.stream(self._stream))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug mode")
            # PyTorch then refuses a read from the device before CUDA sees it and spoils the stream.
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
            yield

    def begin(self) -> CUDAGraph:
        graph = CUDAGraph()
        # The loader's and the meter's threads go on calling CUDA.
        graph.capture_begin(self._handle, capture_error_mode="thread_local")
        return graph

    def end(self, graph: CUDAGraph) -> None:
        graph.capture_end()


def pool_for(device: torch.device) -> Pool | None:
    return Pool(device) if device.type == "cuda" else None


class Recording:
    """A sequence of graphs, with the host's actions between them."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.pieces: list[tuple[CUDAGraph, Action | None]] = []  # Each action follows its graph.
        self._open: CUDAGraph | None = None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Record the device's work in this block, without doing it."""
        with self._pool.capturing():
            self._open = self._pool.begin()
            try:
                yield
            finally:
                self._end(None)

    def outside(self, action: Action) -> None:
        """End the open graph here, and call `action` at this point of each replay.

        It must be called on the thread that captures.
        """
        self._end(action)
        self._open = self._pool.begin()

    def replay(self, with_actions: bool = True) -> None:
        for graph, action in self.pieces:
            graph.replay()
            if action and with_actions:
                action()

    def _end(self, action: Action | None) -> None:
        graph, self._open = self._open, None
        if graph:
            self._pool.end(graph)
            self.pieces.append((graph, action))
