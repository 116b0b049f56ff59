"""A stand-in for CUDA graphs that works on a CPU, for tests and for counting launches.

Like a graph, it keeps a list of operations with the addresses of their tensors and the values of
their Python numbers. Its capture computes nothing that lasts, and refuses reads and collectives.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from asr.criteria import asg, base, ctc, rnnt, transducer
from asr.criteria.kernels import reference
from asr.distributed import device, graphs

_READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal")


class GraphDouble:
    def __init__(self) -> None:
        self.operations: list[tuple[Any, ...]] = []

    def replay(self) -> None:
        with _disable_current_modes():
            for function, arguments, named, outputs in self.operations:
                results = _tensors(function(*arguments, **named))
                for output, result in zip(outputs, results):
                    output.copy_(result)


class PoolDouble(TorchDispatchMode):
    """It has the methods of `asr.distributed.graphs.Pool`."""

    def __init__(self) -> None:
        super().__init__()
        self._graph: GraphDouble | None = None
        self._made: dict[int, Tensor] = {}  # By the address of their memory.
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def clear(self) -> None: ...

    @contextlib.contextmanager
    def measuring(self) -> Iterator[Callable[[], int]]:
        yield lambda: 0

    def has_room(self, num_bytes: float) -> bool:
        return True

    def reserve(self, num_bytes: int) -> bool:
        return True

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Operations must run to give their shapes, so all that they wrote is then undone."""
        try:
            with torch.random.fork_rng([]), self:
                yield
        finally:
            for tensor, before in reversed(self._overwritten):
                tensor.copy_(before)
            for tensor in self._made.values():
                tensor.fill_(math.nan if tensor.is_floating_point() else 0)
            self._made, self._overwritten = {}, []

    def begin(self) -> GraphDouble:
        self._graph = GraphDouble()
        return self._graph

    def end(self, graph: GraphDouble) -> None:
        self._graph = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "c10d" or name in _READS:
            raise RuntimeError(f"{name} is not permitted while a graph is captured")
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        assert self._graph, f"{name} lies between two graphs"
        values = dict(zip((argument.name for argument in func._schema.arguments), args)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = (t.data for t in _tensors(values.get(argument.name)))
                self._overwritten += [
                    (t, t.clone()) for t in written if _address(t) not in self._made
                ]
        frozen = tree_map_only(Tensor, lambda tensor: tensor.data, (args, kwargs))
        result = func(*args, **kwargs)
        given, outputs = set(map(_address, _tensors(frozen))), [t.data for t in _tensors(result)]
        if func._schema.is_mutable:
            self._graph.operations.append((func, *frozen, []))
        elif any(_address(output) not in given for output in outputs):  # It is no view.
            self._graph.operations.append((func, *frozen, outputs))
            self._made |= {_address(t): t for t in outputs if _address(t) not in given}
        return result


def as_on_a_gpu() -> contextlib.ExitStack:
    """Until the stack is closed, a CPU rounds shapes, and `optim.cuda_graphs` gets the double.

    The criteria take their reference, since the dispatcher does not see their numba kernels.
    """
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(graphs, "pool_for", lambda _: PoolDouble()))
    stack.enter_context(mock.patch.object(device, "pads_to_few_shapes", lambda *_: True))
    for module in (asg, base, ctc, rnnt, transducer):
        stack.enter_context(mock.patch.object(module, "backend_for", lambda *_: reference))
    return stack


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
