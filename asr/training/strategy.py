"""Spread a system over the ranks: `ddp`, `zero` or `fsdp`. All store the same full state."""

import contextlib
import functools
import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from asr.config import Config
from asr.distributed.group import Group
from asr.models.recurrent import keep_weights_in_place
from asr.system.system import System
from asr.training.parameters import Rule, apply_freezing

Tensors = dict[str, Tensor]


class Strategy:
    """Plain DDP: every rank holds everything. A rank by itself wraps nothing."""

    def __init__(self, system: System, group: Group, rules: dict[str, Rule]) -> None:
        self.system, self.group, self.rules = system, group, rules
        self.shapes = {name: weight.shape for name, weight in system.named_parameters()}  # Whole.
        self.module: Any = self._wrap() if group.is_connected else system
        self.trained = list(system.parameters())  # Where the backward pass leaves gradients.

    def _wrap(self) -> nn.Module:
        # The front end's buffers are constants, which DDP would broadcast in every step.
        constants = [name for name, _ in self.system.frontend.named_buffers("frontend")]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.system, constants)
        options: dict[str, Any] = {"gradient_as_bucket_view": True}
        # Two operations fill a bucket, and not one for each parameter. Older releases lack this.
        if "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters:
            options["batched_grad_copy"] = True
        # With no device_ids, DDP leaves the batch's lengths and targets on the host.
        return DistributedDataParallel(self.system, **options)

    def unfreeze(self, updates: int) -> None:
        """DDP never syncs a parameter that was frozen when it wrapped the system."""
        apply_freezing(self.system, self.rules, updates)
        if isinstance(self.module, DistributedDataParallel):
            self.module._remove_autograd_hooks()
            self.module = self._wrap()

    def local_parameters(self) -> Tensors:
        """What the optimiser on this rank works on, with the gradients of the last pass."""
        return self._parameters

    @functools.cached_property
    def _parameters(self) -> Tensors:
        return dict(self.system.named_parameters())

    def optimizers(self, kind: Any, groups: list[Any], **settings: Any) -> tuple[Any, Any]:
        """The optimiser to step, and the one inside it that holds this rank's state."""
        optimizer = kind(groups, **settings)
        return optimizer, optimizer

    def syncing(self, enabled: bool) -> contextlib.AbstractContextManager[None]:
        """Whether the passes in this block end by averaging the gradients."""
        if enabled or not self.group.is_connected:
            return contextlib.nullcontext()
        return self.module.no_sync()

    def whole_norm(self, local_norm: Tensor) -> Tensor:
        return local_norm

    def weights(self) -> Tensors:
        """A copy of the whole state dict on rank 0's host. All ranks must call this."""
        return self.gather_parameters(self.system.state_dict())

    def gather_parameters(self, local: Tensors) -> Tensors:
        """Likewise for tensors that are spread over the ranks as the parameters are."""
        return _to_host(local) if self.group.rank == 0 else {}

    def gather_state(self, local: Tensors) -> Tensors:
        """Likewise for the optimiser's tensors, by parameter name."""
        return self.gather_parameters(local)

    def gather_owned(self, owned: Tensors) -> Tensors:
        """Likewise for tensors that are each whole on one rank."""
        return {k: v for part in self.group.gather(_to_host(owned)) for k, v in part.items()}

    def take_local_parts(self, local: Tensors, whole: Tensors) -> None:
        """Fill this rank's tensors from whole ones of the same name, where there are any."""
        for name in local.keys() & whole.keys():
            rows = self.rows_of(self.group.rank, len(whole[name])) if whole[name].dim() else ...
            local[name].copy_(whole[name][rows])

    def rows_of(self, rank: int, count: int) -> slice:
        """Those that a rank holds of a parameter with so many."""
        return slice(0, count)

    def gradients_to_owners(self, owned: list[list[str]]) -> Tensors:
        """The whole gradients of this rank's parameters. `owned` names those of each rank."""
        return self._local_gradients(owned[self.group.rank])

    def updates_from_owners(self, whole: Tensors, owned: list[list[str]]) -> Tensors:
        """This rank's part of every update, in exchange for the whole ones of its parameters."""
        if self.group.size == 1:
            return whole
        own, weights = owned[self.group.rank], self.local_parameters()
        outgoing = [
            [whole[name][self.rows_of(rank, len(whole[name]))] for name in own]
            for rank in range(self.group.size)
        ]
        shapes = [[weights[name].shape for name in names] for names in owned]
        incoming = self.group.exchange(outgoing, shapes)
        return dict(zip(itertools.chain(*owned), itertools.chain(*incoming)))

    def _local_gradients(self, names: Iterable[str]) -> Tensors:
        weights = self.local_parameters()
        return {name: found for name in names if (found := weights[name].grad) is not None}


class ZeroStrategy(Strategy):
    """Each parameter's optimiser state lives on one rank."""

    def optimizers(self, kind: Any, groups: list[Any], **settings: Any) -> tuple[Any, Any]:
        with warnings.catch_warnings():  # That package still uses TorchScript, and says so.
            warnings.simplefilter("ignore")
            from torch.distributed.optim import ZeroRedundancyOptimizer

        # Each rank's parameters become views of one bucket, which it broadcasts in one call.
        keep_weights_in_place(self.system)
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
        keep_weights_in_place(self.system)
        in_half = self.system.model.half_precision_blocks(self.group.device)
        for block in self.system.model.blocks():
            dtype = self.system.dtype if block in in_half else torch.float32
            policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        fully_shard(self.system, mesh=mesh, reshard_after_forward=True)
        self._sharded: dict[str, Any] = dict(self.system.named_parameters())
        self._shards = {name: torch.empty(0, device=self.group.device) for name in self._sharded}
        return self.system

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

    def whole_norm(self, local_norm: Tensor) -> Tensor:
        squared = local_norm.square()
        torch.distributed.all_reduce(squared)
        return squared.sqrt()

    def weights(self) -> Tensors:
        buffers = {k: v for k, v in self.system.state_dict().items() if k not in self._sharded}
        return super().gather_parameters(buffers) | self.gather_parameters(self.local_parameters())

    def gather_parameters(self, local: Tensors) -> Tensors:
        parts = self.group.gather(_to_host(local))
        return {name: torch.cat([part[name] for part in parts]) for name in local if parts}

    def rows_of(self, rank: int, count: int) -> slice:
        rows = -(-count // self.group.size)
        return slice(min(rank * rows, count), min((rank + 1) * rows, count))

    def gradients_to_owners(self, owned: list[list[str]]) -> Tensors:
        def shard_shape(name: str, rank: int) -> torch.Size:
            count, *rest = self.shapes[name]
            rows = self.rows_of(rank, count)
            return torch.Size([rows.stop - rows.start, *rest])

        own, gradients = owned[self.group.rank], self._local_gradients(itertools.chain(*owned))
        outgoing = [[gradients[name] for name in names] for names in owned]
        shapes = [[shard_shape(name, rank) for name in own] for rank in range(self.group.size)]
        incoming = self.group.exchange(outgoing, shapes)
        return {name: torch.cat(shards) for name, shards in zip(own, zip(*incoming))}


def distribute(
    system: System, config: Config, group: Group, rules: dict[str, Rule], updates: int
) -> Strategy:
    """Wrap a system that holds its first weights on this rank's device."""
    apply_freezing(system, rules, updates)
    name = config.distributed.strategy if group.is_connected else "ddp"
    kind = {"ddp": Strategy, "zero": ZeroStrategy, "fsdp": ShardedStrategy}[name]
    return kind(system, group, rules)


def _to_host(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
