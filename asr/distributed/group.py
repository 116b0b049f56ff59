"""Exchange values between the ranks of a job, and agree to stop for a signal."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from asr.data import cache
from asr.data.batching.loader import Fault
from asr.distributed import device, rendezvous
from asr.distributed.cluster import Cluster
from asr.distributed.memory import Heap
from asr.distributed.watchdog import watch
from asr.support.parallel import available_cores, core_quota
from asr.support.processes import STOP_SIGNALS

Value = TypeVar("Value")

# The watchdog finds hangs, and names their rank. Collectives themselves may wait for as long as
# rank 0 takes to index a corpus.
_TIMEOUT = timedelta(days=2)
_CONNECTING_ADVICE = (
    "The ranks could not connect. Check the firewall, name the network in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME, or set NCCL_DEBUG=INFO to see why; if it is only slow, raise --timeout."
)


class Stopped(SystemExit):
    """All ranks agreed to stop for a signal. The exit status is what a shell would give."""

    def __init__(self, number: int) -> None:
        self.number, self.name, self.status = number, signal.Signals(number).name, 128 + number
        super().__init__(self.status)


class StopRequest:
    def __init__(self, is_called: bool = False) -> None:
        self.number: int | None = None
        self._is_called, self._is_immediate = is_called, False

    def votes(self) -> list[int]:
        """Return 0 or 1 for each stop signal, to be summed over the ranks."""
        return [int(self.number == number) for number in STOP_SIGNALS]

    @staticmethod
    def raise_if_agreed(votes: Sequence[int]) -> None:
        for number, count in zip(STOP_SIGNALS, votes):
            if count:
                raise Stopped(number)

    @contextlib.contextmanager
    def immediate(self) -> Iterator[None]:
        """Raise `Stopped` as soon as a signal comes, in a block that has nothing to save."""
        self._is_immediate = True
        try:
            if self.number:
                raise Stopped(self.number)
            yield
        finally:
            self._is_immediate = False

    @contextlib.contextmanager
    def listening(
        self, impatient: bool, forward: Callable[[int], None] | None = None
    ) -> Iterator[None]:
        """Note stop signals. If `impatient`, a second Ctrl-C ends the process or call at once."""

        def handle(number: int, _frame: object) -> None:
            if self._is_immediate:
                self._is_immediate = False  # A second signal must not break the cleaning up.
                raise Stopped(number)
            if impatient and number == signal.SIGINT and self.number is not None:
                if self._is_called:
                    raise KeyboardInterrupt
                os._exit(128 + number)
            if impatient and self.number is None:
                with contextlib.suppress(OSError):
                    os.write(2, b"\nStopping after this step. Ctrl-C again exits at once.\n")
            self.number = self.number or number
            if forward:
                forward(number)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


class Group:
    """The ranks of a job. Host values use a separate gloo group, so they never wait for a GPU."""

    def __init__(
        self, cluster: Cluster, store: dist.Store | None = None, stop: StopRequest | None = None
    ) -> None:
        self.cluster, self.store = cluster, store
        self.rank, self.size = cluster.rank or 0, cluster.size
        self.is_connected = store is not None  # One rank is too, if torchrun started it.
        self.stop = stop or StopRequest(cluster.is_called)
        self._arrivals = 0
        self.cores: float = available_cores()
        if store is not None:
            everyone = rendezvous.introduce(store, cluster)
            share = rendezvous.share_of_cores(everyone, self.rank)
            self.cores = min(share, core_quota() / cluster.local_size)
            if not cluster.has_launcher:
                rendezvous.choose_interface(everyone, self.rank)
        self.device = device.claim(cluster.use_cuda, cluster.local_rank, self.cores)
        self.heap = Heap(self.device)
        if store is not None:
            with watch(lambda: self._arrivals, store, cluster, _CONNECTING_ADVICE):
                self._connect(store)

    def _connect(self, store: dist.Store) -> None:
        # A client that waits for a key blocks all its threads, and the watchdog has this one.
        client, backend = dist.PrefixStore("group", store.clone()), self.cluster.backend
        dist.init_process_group(
            backend, store=client, rank=self.rank, world_size=self.size, timeout=_TIMEOUT
        )
        self.arrive()
        self._hosts: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self.arrive()
        # NCCL connects in its first collective.
        ones = torch.ones(1, device=self.device)
        dist.all_reduce(ones)
        device.wait_for(device.mark(self.device))

    def prepare(self, lead: Callable[[], Value], follow: Callable[[Value], object]) -> Value:
        """Call `lead` on rank 0 while the others wait, and then `follow` on them with its result.

        The others trust the caches that rank 0 has verified. A signal ends `lead` at once.
        """
        message: tuple[int, Any, cache.Stamps] = 0, None, {}
        if self.rank == 0:
            try:
                with self.stop.immediate():
                    message = 0, lead(), cache.verified
            except Stopped as stopped:
                message = stopped.number, None, {}
        signal_number, result, stamps = self.broadcast(message)
        if signal_number:
            raise Stopped(signal_number)
        if self.rank:
            with cache.trusting(stamps):
                follow(result)
        return result

    def arrive(self) -> None:
        """Tell the watchdog that this rank has reached a point where it may wait for the others."""
        self._arrivals += 1

    def heartbeat(self) -> None:
        """Show progress, free memory and stop for a signal, between a rank's own batches."""
        self.arrive()
        self.heap.trim_if_grown()
        if self.stop.number:
            raise Stopped(self.stop.number)

    def ranks_on_device(self) -> int:
        """Count the ranks that share this rank's device. Only gloo lets them share a GPU."""
        if self.device.type != "cuda":
            return self.cluster.local_size
        shares = self.cluster.backend == "gloo"
        return -(-self.cluster.local_size // torch.cuda.device_count()) if shares else 1

    def start_sum(self, numbers: Sequence[int]) -> Callable[[], list[int]]:
        """Start adding numbers over the ranks. The function returned waits for the sums."""
        if self.size == 1:
            return lambda: list(numbers)
        sums = torch.tensor(numbers)
        work = dist.all_reduce(sums, group=self._hosts, async_op=True)

        def result() -> list[int]:
            self.arrive()
            work.wait()
            return sums.tolist()

        return result

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            self.arrive()
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            self.arrive()
            dist.gather_object(value, values or None, dst=0, group=self._hosts)
        return values

    def broadcast(self, value: Value) -> Value:
        """Return rank 0's value on every rank."""
        box = [value]
        if self.size > 1:
            self.arrive()
            dist.broadcast_object_list(box, src=0, group=self._hosts)
        return box[0]

    def exchange(
        self, outgoing: list[list[Tensor]], shapes: list[list[torch.Size]], dtype: torch.dtype
    ) -> list[list[Tensor]]:
        """Send each rank its tensors of this type, and get those of these shapes from each.

        It is one collective on the device, for which the host does not wait.
        """
        nothing = torch.empty(0, device=self.device, dtype=dtype)
        sent = torch.cat([nothing, *(tensor.flatten() for part in outgoing for tensor in part)])
        sizes = [[shape.numel() for shape in part] for part in shapes]
        totals = [sum(part) for part in sizes]
        received = nothing.new_empty(sum(totals))
        self.arrive()
        dist.all_to_all_single(received, sent, totals, [sum(map(torch.numel, p)) for p in outgoing])
        pieces = iter(received.split([size for part in sizes for size in part]))
        return [[next(pieces).view(shape) for shape in part] for part in shapes]

    def start_gather(self, gathered: Tensor, local: Tensor) -> Callable[[], object]:
        """Start filling `gathered[rank]` with each rank's `local`, beside the device's other work.

        The function returned makes the device wait for the result.
        """
        self.arrive()
        work: Any = dist.all_gather(list(gathered.unbind()), local, async_op=True)
        return work.wait

    @contextlib.contextmanager
    def watched(self, at_least_seconds: float = 0) -> Iterator[None]:
        """Stop the job if it hangs in here. A single rank is not watched, for debuggers."""
        if self.store is None or self.size == 1:
            yield
            return
        self.all_gather(None)  # Set-up may take any time, and not the same on each rank.
        limit = max(self.cluster.timeout, at_least_seconds)
        with watch(lambda: self._arrivals, self.store, replace(self.cluster, timeout=limit)):
            yield
            self.all_gather(None)


class DataFault(Exception):
    """All ranks have agreed that one of them cannot get its data. They must all create it."""

    def __init__(self, group: Group, fault: Fault | None) -> None:
        self.error = next(filter(None, group.all_gather(fault)))
