"""Decode and pad batches in a worker process, and send them to the rank through a socket."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import Any

import torch
from torch import Tensor

from asr.data.batching.batch import Batch
from asr.data.batching.updates import Request, Updates
from asr.support.errors import InputError, RunError
from asr.support.processes import STOP_SIGNALS, die_with_parent

# A forked worker shares the mapped index, and starts in milliseconds.
FORKS = sys.platform == "linux"

_DYING_SECONDS = 5  # A worker's socket closes a moment before it has ended.
_SIZE_BYTES = 8
_LARGE_BYTES = 2**16


class WorkerDied(RunError):
    """A loader worker is gone, and with it the batches that it held."""


class Worker:
    """The rank's handle on a worker process. Only one thread at a time may call `load`."""

    def __init__(self, updates: Updates) -> None:
        self._socket, far_end = socket.socketpair()
        self._socket.setblocking(True)
        context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")
        arguments = updates, far_end, os.getpid()
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        with far_end:  # Only the worker keeps it open, so its death ends any wait on the socket.
            self._process.start()

    def load(self, request: Request, pin_memory: bool) -> list[Batch]:
        try:
            _send(self._socket, request)
            reply = _receive(self._socket, pin_memory)
        except (EOFError, OSError):
            self._process.join(_DYING_SECONDS)
            raise WorkerDied(
                f"A loader worker ended with status {self._process.exitcode}. If it was killed, "
                "memory may have run out: lower data.num_workers."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        batches = [batch.map(torch.from_numpy) for batch in reply]
        return [batch.pin_memory() for batch in batches] if pin_memory else batches

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.join()
        self._socket.close()


def _serve(updates: Updates, peer: socket.socket, parent: int) -> None:
    die_with_parent(parent)
    # Terminals and schedulers signal every process, and the rank needs data to finish its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # Freeing a GPU's tensor that came with the fork would crash this process.
    torch.set_num_threads(1)
    peer.setblocking(True)
    while True:
        try:
            request = _receive(peer)
        except EOFError:
            return
        _send(peer, _reply(updates, request))


def _reply(updates: Updates, request: Request) -> list[Batch] | Exception:
    try:
        batches = updates.load(request, compact=True)
        return [batch.map(Tensor.numpy) for batch in batches]
    except InputError as error:
        return error
    except Exception:
        return RuntimeError(f"A loader worker failed:\n{traceback.format_exc().rstrip()}")


def _send(peer: socket.socket, message: object) -> None:
    """Send a pickle, and after it the memory of its large arrays, which is not copied into it."""
    large: list[memoryview] = []

    def is_pickled(array: pickle.PickleBuffer) -> bool:
        if array.raw().nbytes < _LARGE_BYTES:
            return True
        large.append(array.raw())
        return False

    body = pickle.dumps(message, protocol=5, buffer_callback=is_pickled)
    header = pickle.dumps((body, [len(memory) for memory in large]))
    peer.sendall(len(header).to_bytes(_SIZE_BYTES) + header)
    for memory in large:
        peer.sendall(memory)


def _receive(peer: socket.socket, pin_memory: bool = False) -> Any:
    size = int.from_bytes(_read(peer, _SIZE_BYTES))
    body, sizes = pickle.loads(_read(peer, size))
    return pickle.loads(body, buffers=[_read(peer, size, pin_memory) for size in sizes])


def _read(peer: socket.socket, size: int, pin_memory: bool = False) -> memoryview:
    whole = unfilled = torch.empty(size, dtype=torch.uint8, pin_memory=pin_memory).numpy().data
    while unfilled:
        if not (count := peer.recv_into(unfilled, 0, socket.MSG_WAITALL)):
            raise EOFError
        unfilled = unfilled[count:]
    return whole
