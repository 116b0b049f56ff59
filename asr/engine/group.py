"""The ranks of a job, and what their hosts say to each other."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from asr.engine import device
from asr.engine.cluster import Cluster
from asr.engine.watchdog import Pulse, watch

Value = TypeVar("Value")

# The watchdog finds hangs, and names their rank. Collectives themselves may wait for as long as
# rank 0 takes to index a corpus.
_PATIENCE = timedelta(days=2)


class Group:
    """Host values travel over a gloo group of their own, so that they never wait for a GPU."""

    def __init__(self, cluster: Cluster, store: dist.Store | None = None) -> None:
        self.cluster, self.store = cluster, store
        self.rank, self.size = cluster.rank or 0, cluster.size
        self.device = device.claim(cluster.use_cuda, cluster.local_rank, cluster.local_size)
        self.pulse = Pulse()
        if store is not None:
            dist.init_process_group(
                cluster.backend,
                store=dist.PrefixStore("group", store),
                rank=self.rank,
                world_size=self.size,
                timeout=_PATIENCE,
            )
            self._hosts: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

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

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Stop the job if it hangs in here. One rank alone is left in peace, for debuggers."""
        if self.store is None or self.size == 1:
            yield
            return
        self.all_gather(None)  # Set-up may take any time, and not the same on each rank.
        with watch(self.pulse, self.store, self.cluster):
            yield
            self.all_gather(None)
