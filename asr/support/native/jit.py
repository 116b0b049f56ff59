"""Compile functions with numba, and keep its thread count equal to PyTorch's."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numba
import torch

Compiled = Callable[..., Any]

# The flags that assume finite numbers stay off: -inf is a score, and NaN must reach the loss.
# So does reordering: a kernel from the cache would sum in another order than one just compiled.
_IN_ORDER = {"contract"}

# Compiles a kernel's helper. It cannot allocate, so its array views need no reference counting.
inner = numba.njit(fastmath=_IN_ORDER, error_model="numpy", _nrt=False)
# Compiles a function of numbers into each loop that calls it, so that the loop vectorises.
scalar = numba.njit(fastmath=_IN_ORDER, error_model="numpy", forceinline=True)
# Inlines a helper that takes many arrays, which would cost more to pass than its work does.
inlined = numba.njit(error_model="numpy", forceinline=True, _nrt=False)


def serial(function: Compiled) -> Compiled:
    """Compile a function of arrays that runs on its caller's thread and releases the GIL."""
    return _cached(function, _nrt=False)


def kernel(function: Compiled) -> Compiled:
    """Compile a function with a `prange` loop. It is called with CPU tensors for its arrays.

    Pass copies of parameters: a NumPy view pins its storage, which FSDP must be able to free.
    """
    only_prange = dict.fromkeys(
        ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"],
        False,
    )
    compiled = _cached(function, parallel={**only_prange, "prange": True})

    @functools.wraps(function)
    def launch(*arguments: Any) -> None:
        _match_threads()
        compiled(*[a.numpy(force=True) if isinstance(a, torch.Tensor) else a for a in arguments])

    return launch


def _cached(function: Compiled, **options: Any) -> Compiled:
    compile_it = functools.partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return compile_it(cache=True)
    except RuntimeError:  # There is no writable folder for the cache.
        return compile_it(cache=False)


_numba_threads = 0
_forked_after_launch = False


def can_launch() -> bool:
    """Return False in a child forked after a kernel ran, which numba would kill at a launch."""
    return not _forked_after_launch


def _after_fork() -> None:
    global _forked_after_launch
    _forked_after_launch = _numba_threads > 0
    torch.set_num_threads(1)  # PyTorch would wait for ever for its parent's OpenMP threads.


@functools.cache
def guard_forks() -> None:
    """Let processes forked from now on run PyTorch on one thread. The first launch calls this."""
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def restoring_thread_counts() -> Iterator[None]:
    """Restore the thread counts of PyTorch and numba on exit."""
    global _numba_threads
    torch_threads, numba_threads = torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS
    with contextlib.suppress(ValueError):  # numba has no pool yet, and asking would start one.
        numba.threading_layer()
        numba_threads = numba.get_num_threads()
    try:
        yield
    finally:
        if _numba_threads:
            numba.set_num_threads(numba_threads)
            _numba_threads = numba_threads
        torch.set_num_threads(torch_threads)


def _match_threads() -> None:
    global _numba_threads
    torch_threads = torch.get_num_threads()
    if torch_threads != _numba_threads:
        guard_forks()
        numba.set_num_threads(min(torch_threads, numba.config.NUMBA_NUM_THREADS))
        # Starting numba's pool resets the OpenMP thread count that PyTorch shares with it.
        torch.set_num_threads(torch_threads)
        _numba_threads = torch_threads
