"""Spread a task over the ranks with `ddp`, `zero` or `fsdp`. All three save the same state."""

import contextlib
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import GradBucket
from torch.nn.parallel import DistributedDataParallel

from asr.config import Config
from asr.data.batching.batch import Batch
from asr.distributed.device import compute_dtype, copy_to_host
from asr.distributed.graphs import Outside
from asr.distributed.group import Group
from asr.models.recurrent import keep_weights_in_place
from asr.runs.weights import fingerprint
from asr.tasks.task import Output, Task
from asr.training.parameters import Rule, apply_freezing

Tensors = dict[str, Tensor]


class Strategy:
    """Plain DDP: every rank holds everything. A rank by itself wraps nothing.

    Gradients cross the network as `exchange_dtype`. With `keeps_gradients`, they are zeroed in
    place after an update, and so stay at the addresses that a graph has recorded.
    """

    def __init__(
        self,
        task: Task,
        group: Group,
        rules: dict[str, Rule],
        exchange_dtype: torch.dtype = torch.float32,
        keeps_gradients: bool = False,
    ) -> None:
        self.task, self.group, self.rules = task, group, rules
        self._exchange_dtype, self._keeps_gradients = exchange_dtype, keeps_gradients
        self.shapes = {name: weight.shape for name, weight in task.named_parameters()}  # Unsharded.
        self.module: Any = self._wrap() if group.is_connected else task
        self._parameters: Tensors = dict(task.named_parameters())  # They get the gradients.

    def _wrap(self) -> nn.Module:
        # These buffers are the same on all ranks, and DDP would broadcast them in every step.
        constant = [name for name, _ in self.task.frontend.named_buffers("task.frontend")]
        wrapped = _OptionalPass(self.task)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            wrapped, [*constant, "task.dropout_seed"]
        )
        options: dict[str, Any] = {"gradient_as_bucket_view": True}
        # Two operations fill a bucket, and not one for each parameter. Older releases lack this.
        if "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters:
            options["batched_grad_copy"] = not self._keeps_gradients
        # With no device_ids, DDP leaves the batch as it is.
        module = DistributedDataParallel(wrapped, **options)
        # Without a hook, DDP divides each gradient that is already in its bucket by itself.
        if self._keeps_gradients or self._exchange_dtype != torch.float32:
            module.register_comm_hook(self._exchange_dtype, _average_bucket)
        return module

    def unfreeze(self, updates: int) -> None:
        """Unfreeze what is due, and wrap the task anew, as DDP ignores what it saw frozen."""
        apply_freezing(self.task, self.rules, updates)
        if isinstance(self.module, DistributedDataParallel):
            self.module._remove_autograd_hooks()
            self.module = self._wrap()

    def expect_gradients(self) -> None:
        """Prepare DDP for a pass that does not go through `module`, such as a replayed one."""
        if self.group.is_connected:
            self.module(None)

    def announce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Tell DDP that a replayed pass has added these gradients, so that it exchanges them."""
        _NoGradient.apply(*parameters).backward(torch.empty(0))

    def zero_grad(self) -> None:
        if self._keeps_gradients:
            torch._foreach_zero_([p.grad for p in self._parameters.values() if p.grad is not None])
        else:
            for parameter in self._parameters.values():
                parameter.grad = None

    def local_parameters(self) -> Tensors:
        """Return the tensors that this rank's optimiser updates, with the last pass's gradients."""
        return self._parameters

    def optimizers(self, kind: Any, groups: list[Any], **settings: Any) -> tuple[Any, Any]:
        """Return the optimiser to step, and the one inside it that holds this rank's state."""
        optimizer = kind(groups, **settings)
        return optimizer, optimizer

    def syncing(self, enabled: bool) -> contextlib.AbstractContextManager[None]:
        """Set whether the passes in this block end by averaging the gradients over the ranks."""
        if enabled or not self.group.is_connected:
            return contextlib.nullcontext()
        return self.module.no_sync()

    def unsharded(self) -> contextlib.AbstractContextManager[None]:
        """Run the task without collectives in this block, so each rank can make its own passes."""
        return contextlib.nullcontext()

    def whole_norm(self, local_norm: Tensor) -> Tensor:
        return local_norm

    def weights(self) -> Tensors:
        """Copy the whole state dict to rank 0's host. All ranks must call this."""
        state = self.task.state_dict()
        # A frozen encoder may take gigabytes, and on the host it needs no copy.
        frozen = (name for name, rule in self.rules.items() if rule.frozen_for == math.inf)
        fixed = {
            name for name in frozen if name.startswith("model.encoder.") and state[name].is_cpu
        }
        copies = self.gather_parameters({k: v for k, v in state.items() if k not in fixed})
        return state | copies if self.group.rank == 0 else {}

    def fingerprint(self) -> str:
        """Return the weights' fingerprint on rank 0. All ranks must call this."""
        return fingerprint(self.task.state_dict()) if self.group.rank == 0 else ""

    def gather_parameters(self, local: Tensors) -> Tensors:
        """Copy tensors that are sharded like the parameters to rank 0's host. All ranks call it."""
        return copy_to_host(local) if self.group.rank == 0 else {}

    def gather_state(self, local: Tensors) -> Tensors:
        """Bring the optimiser's tensors, by parameter name, to rank 0's host. All ranks call it.

        Those that are whole and already there are not copied, and so change with the next step.
        """
        is_there = self.group.rank == 0 and self.group.device.type == "cpu"
        return dict(local) if is_there else self.gather_parameters(local)

    def gather_owned(self, owned: Tensors) -> Tensors:
        """Copy tensors that are each whole on one rank to rank 0's host. All ranks call it."""
        return {k: v for part in self.group.gather(copy_to_host(owned)) for k, v in part.items()}

    def take_local_parts(self, local: Tensors, whole: Tensors) -> None:
        """Fill this rank's tensors from whole ones of the same name, where there are any."""
        for name in local.keys() & whole.keys():
            rows = self.rows_of(self.group.rank, len(whole[name])) if whole[name].dim() else ...
            local[name].copy_(whole[name][rows])

    def rows_of(self, rank: int, count: int) -> slice:
        """Return the rows of a `count`-row parameter that `rank` stores."""
        return slice(0, count)

    def gradients_to_owners(self, owned: list[list[str]]) -> Tensors:
        """Return the whole gradients of this rank's parameters. `owned` names each rank's."""
        return self._local_gradients(owned[self.group.rank])

    def share_updates(
        self, whole: Tensor, counts: list[int], outside: Outside
    ) -> Callable[[], Tensor]:
        """Start sending the updates [matrices, rows, columns] that this rank has computed.

        `counts` has each rank's number of matrices. The function returned gives this rank's rows of
        all ranks' updates, in the order of the ranks.
        """
        if self.group.size == 1:
            return lambda: whole
        padded = F.pad(whole, (0, 0, 0, 0, 0, max(counts) - len(whole)))
        gathered, waits = padded.new_empty(len(counts), *padded.shape), []
        outside(lambda: waits.append(self.group.start_gather(gathered, padded)))

        def receive() -> Tensor:
            outside(lambda: waits.pop()())
            return torch.cat([part[:count] for part, count in zip(gathered, counts)])

        return receive

    def _local_gradients(self, names: Iterable[str]) -> Tensors:
        weights = self.local_parameters()
        return {name: grad for name in names if (grad := weights[name].grad) is not None}


class ZeroStrategy(Strategy):
    """Each parameter's optimiser state lives on one rank."""

    def optimizers(self, kind: Any, groups: list[Any], **settings: Any) -> tuple[Any, Any]:
        with warnings.catch_warnings():  # That package still uses TorchScript, and says so.
            warnings.simplefilter("ignore")
            from torch.distributed.optim import ZeroRedundancyOptimizer

        # Each rank's parameters become views of one bucket, which it broadcasts in one call.
        keep_weights_in_place(self.task)
        optimizer = ZeroRedundancyOptimizer(
            groups, kind, parameters_as_bucket_view=True, **settings
        )
        return optimizer, optimizer.optim

    def gather_state(self, local: Tensors) -> Tensors:
        return self.gather_owned(local)


class ShardedStrategy(Strategy):
    """FSDP2: parameters, gradients and optimiser state are cut along their first axis."""

    def _wrap(self) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.group.device.type, (self.group.size,))
        keep_weights_in_place(self.task)
        in_half = self.task.model.half_precision_blocks(self.group.device)
        for block in self.task.blocks():
            dtype = self.task.dtype if block in in_half else torch.float32
            policy = MixedPrecisionPolicy(dtype, self._exchange_dtype, cast_forward_inputs=False)
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        fully_shard(self.task, mesh=mesh, reshard_after_forward=True)
        self._sharded: dict[str, Any] = dict(self.task.named_parameters())
        self._shards = {name: torch.empty(0, device=self.group.device) for name in self._sharded}
        return self.task

    def local_parameters(self) -> Tensors:
        # Plain views of the shards let the same fused optimiser serve every strategy.
        with torch.no_grad():
            for name, sharded in self._sharded.items():
                self._shards[name].data = sharded.to_local()
                self._shards[name].grad = None if sharded.grad is None else sharded.grad.to_local()
        return self._shards

    @contextlib.contextmanager
    def syncing(self, enabled: bool) -> Iterator[None]:
        self.module.set_requires_gradient_sync(enabled)
        yield

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[None]:
        parts: list[Any] = [self.task, *self.task.blocks()]
        self.module.set_reshard_after_forward(False)
        for part in parts:
            part.unshard()
        try:
            yield
        finally:
            self.module.set_reshard_after_forward(True)
            for part in parts:
                part.reshard()

    def whole_norm(self, local_norm: Tensor) -> Tensor:
        squared = local_norm.square()
        torch.distributed.all_reduce(squared)
        return squared.sqrt()

    def weights(self) -> Tensors:
        buffers = {k: v for k, v in self.task.state_dict().items() if k not in self._sharded}
        return super().gather_parameters(buffers) | self.gather_parameters(self.local_parameters())

    def fingerprint(self) -> str:
        return fingerprint(self.weights())

    def gather_parameters(self, local: Tensors) -> Tensors:
        parts = self.group.gather(copy_to_host(local))
        return {name: torch.cat([part[name] for part in parts]) for name in local if parts}

    def gather_state(self, local: Tensors) -> Tensors:
        return self.gather_parameters(local)

    def rows_of(self, rank: int, count: int) -> slice:
        rows = -(-count // self.group.size)
        return slice(min(rank * rows, count), min((rank + 1) * rows, count))

    def gradients_to_owners(self, owned: list[list[str]]) -> Tensors:
        def shard_shape(name: str, rank: int) -> torch.Size:
            count, *rest = self.shapes[name]
            rows = self.rows_of(rank, count)
            return torch.Size([rows.stop - rows.start, *rest])

        names, gradients = owned[self.group.rank], self._local_gradients(itertools.chain(*owned))
        outgoing = [[gradients[name] for name in rank_names] for rank_names in owned]
        shapes = [[shard_shape(name, rank) for name in names] for rank in range(self.group.size)]
        incoming = self.group.exchange(outgoing, shapes, torch.float32)
        return {name: torch.cat(shards) for name, shards in zip(names, zip(*incoming))}

    def share_updates(
        self, whole: Tensor, counts: list[int], outside: Outside
    ) -> Callable[[], Tensor]:
        _, num_rows, num_columns = whole.shape
        outgoing = [[whole[:, self.rows_of(rank, num_rows)]] for rank in range(self.group.size)]
        rows = self.rows_of(self.group.rank, num_rows)
        shapes = [[torch.Size([count, rows.stop - rows.start, num_columns])] for count in counts]
        incoming = self.group.exchange(outgoing, shapes, whole.dtype)
        return lambda: torch.cat([part for (part,) in incoming])


def distribute(
    task: Task,
    config: Config,
    group: Group,
    rules: dict[str, Rule],
    updates: int,
    keeps_gradients: bool,
) -> Strategy:
    """Wrap a task that holds its first weights on this rank's device."""
    apply_freezing(task, rules, updates)
    name = config.distributed.strategy if group.is_connected else "ddp"
    kind = {"ddp": Strategy, "zero": ZeroStrategy, "fsdp": ShardedStrategy}[name]
    exchange_dtype = compute_dtype(config.distributed.gradient_precision, group.device)
    return kind(task, group, rules, exchange_dtype, keeps_gradients)


class _OptionalPass(nn.Module):
    """The module that DDP wraps. A call without a batch only prepares DDP for a backward pass."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Batch | None, *arguments: Any) -> Output | None:
        return self.task(batch, *arguments) if batch else None


class _NoGradient(torch.autograd.Function):
    """A function whose backward pass adds no gradient, but calls DDP's hooks on its inputs."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _average_bucket(dtype: torch.dtype, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    gradients = bucket.buffer().div_(torch.distributed.get_world_size())
    sent = gradients.to(dtype)
    work: Any = torch.distributed.all_reduce(sent, async_op=True)
    return work.get_future().then(
        lambda _: gradients if sent is gradients else gradients.copy_(sent)
    )
