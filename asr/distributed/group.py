"""The ranks of a job, and what their hosts say to each other."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from asr.distributed import device, neighbours
from asr.distributed.cluster import Cluster
from asr.distributed.heap import Heap
from asr.distributed.signals import Stopped, StopRequest
from asr.distributed.watchdog import Pulse, watch
from asr.support.parallel import available_cores, core_quota

Value = TypeVar("Value")

# The watchdog finds hangs, and names their rank. Collectives themselves may wait for as long as
# rank 0 takes to index a corpus.
_TIMEOUT = timedelta(days=2)
_CONNECTING_ADVICE = (
    "The ranks could not connect. Check the firewall, name the network in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME, or set NCCL_DEBUG=INFO to see why; if it is only slow, raise --timeout."
)


class Group:
    """Host values travel over a gloo group of their own, so that they never wait for a GPU."""

    def __init__(self, cluster: Cluster, store: dist.Store | None = None) -> None:
        self.cluster, self.store = cluster, store
        self.rank, self.size = cluster.rank or 0, cluster.size
        self.is_connected = store is not None  # One rank is too, if torchrun started it.
        self.pulse = Pulse()
        self.cores: float = available_cores()
        if store is not None:
            everyone = neighbours.introduce(store, cluster)
            share = neighbours.share_of_cores(everyone, self.rank)
            self.cores = min(share, core_quota() / cluster.local_size)
            if not cluster.has_launcher:
                neighbours.choose_interface(everyone, self.rank)
        self.device = device.claim(cluster.use_cuda, cluster.local_rank, self.cores)
        self.heap = Heap(self.device)
        if store is not None:
            with watch(self.pulse, store, cluster, _CONNECTING_ADVICE):
                self._connect(store)

    def _connect(self, store: dist.Store) -> None:
        # A client that waits for a key blocks all its threads, and the watchdog has this one.
        own = dist.PrefixStore("group", store.clone())
        dist.init_process_group(
            self.cluster.backend, store=own, rank=self.rank, world_size=self.size, timeout=_TIMEOUT
        )
        self.pulse.arrive()
        self._hosts: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self.pulse.arrive()
        # NCCL connects in its first collective.
        ones = torch.ones(1, device=self.device)
        dist.all_reduce(ones)
        device.wait_for(device.mark(self.device))

    def heartbeat(self, stop: StopRequest) -> None:
        """Between batches of its own work, a rank shows life, frees memory and heeds a signal."""
        self.pulse.arrive()
        self.heap.trim_if_grown()
        if stop.number:
            raise Stopped(stop.number)

    def ranks_on_device(self) -> int:
        """How many ranks share this one's device. Only gloo lets them share a GPU."""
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
            self.pulse.arrive()
            work.wait()
            return sums.tolist()

        return result

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            self.pulse.arrive()
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value on rank 0, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            self.pulse.arrive()
            dist.gather_object(value, values or None, dst=0, group=self._hosts)
        return values

    def broadcast(self, value: Value) -> Value:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            self.pulse.arrive()
            dist.broadcast_object_list(box, src=0, group=self._hosts)
        return box[0]

    def exchange(
        self, outgoing: list[list[Tensor]], shapes: list[list[torch.Size]], dtype: torch.dtype
    ) -> list[list[Tensor]]:
        """Send each rank its tensors of this type, and get those of these shapes from each.

        It is one collective on the device, for which the host does not wait.
        """
        nothing = torch.empty(0, device=self.device, dtype=dtype)
        sent = torch.cat([nothing, *(tensor.flatten() for own in outgoing for tensor in own)])
        sizes = [[shape.numel() for shape in own] for own in shapes]
        totals = [sum(own) for own in sizes]
        received = nothing.new_empty(sum(totals))
        self.pulse.arrive()
        dist.all_to_all_single(received, sent, totals, [sum(map(torch.numel, o)) for o in outgoing])
        pieces = iter(received.split([size for own in sizes for size in own]))
        return [[next(pieces).view(shape) for shape in own] for own in shapes]

    def start_gather(self, everyones: Tensor, mine: Tensor) -> Callable[[], object]:
        """Start filling `everyones[rank]` with each rank's `mine`, beside the device's other work.

        The function returned makes the device wait for the result.
        """
        self.pulse.arrive()
        work: Any = dist.all_gather(list(everyones.unbind()), mine, async_op=True)
        return work.wait

    @contextlib.contextmanager
    def watched(self, at_least_seconds: float = 0) -> Iterator[None]:
        """Stop the job if it hangs in here. One rank alone is left in peace, for debuggers."""
        if self.store is None or self.size == 1:
            yield
            return
        self.all_gather(None)  # Set-up may take any time, and not the same on each rank.
        limit = max(self.cluster.timeout, at_least_seconds)
        with watch(self.pulse, self.store, replace(self.cluster, timeout=limit)):
            yield
            self.all_gather(None)
