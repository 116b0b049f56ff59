"""Muon (Jordan et al., 2024): a matrix's update is its momentum, made nearly orthogonal.

Each matrix belongs to one rank, which keeps its momentum and finds its update for all ranks.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr.config import OptimConfig
from asr.distributed.graphs import Outside
from asr.training.parameters import Rule
from asr.training.strategy import Strategy, Tensors

_ITERATIONS = 5
_QUINTIC = 3.4445, -4.7750, 2.0315
# Times the root of its larger side, an orthogonal matrix has about the size of an update of
# AdamW's, so that the two can share a rate and a weight decay (Liu et al., 2025).
_ADAMW_SIZE = 0.2


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring each matrix's singular values near to one, by Newton-Schulz iterations."""
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    x = (matrices / norms.clamp_min(1e-12)).to(dtype)
    is_tall = x.shape[1] > x.shape[2]
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, *((x, factor) if is_tall else (factor, x)), beta=linear)
    return x


class _Stack(NamedTuple):
    """Matrices of one shape that start to learn together."""

    owned: list[list[str]]  # The names of each rank's matrices.
    momentum: Tensor  # [matrices, rows, columns], for this rank's matrices.

    @property
    def names(self) -> list[str]:
        return [name for names in self.owned for name in names]


class Muon:
    def __init__(self, strategy: Strategy, names: list[str], config: OptimConfig) -> None:
        self.strategy, self.decay = strategy, config.muon_momentum
        group, shapes = strategy.group, strategy.shapes

        def kind(name: str) -> tuple[int, torch.Size, float]:
            return shapes[name].numel(), shapes[name], strategy.rules[name].frozen_for

        # Dealt out by size, the matrices give each rank about the same work.
        in_order = sorted(names, key=kind)
        dealt = [in_order[rank :: group.size] for rank in range(group.size)]
        self._stacks = []
        for key in dict.fromkeys(map(kind, in_order)):
            owned = [[name for name in rank_names if kind(name) == key] for rank_names in dealt]
            momentum = torch.zeros(len(owned[group.rank]), *key[1], device=group.device)
            self._stacks.append(_Stack(owned, momentum))

    def step(self, rate_factor: Tensor, divisor: Tensor, skipped: Tensor, outside: Outside) -> None:
        """Apply the gradients divided by `divisor`. If `skipped` is 1, nothing changes."""
        strategy, weights = self.strategy, self.strategy.local_parameters()
        stacks = [stack for stack in self._stacks if weights[stack.names[0]].grad is not None]
        if not stacks:
            return
        gradients = strategy.gradients_to_owners(
            [list(itertools.chain(*owned)) for owned in zip(*(stack.owned for stack in stacks))]
        )
        # A stack's directions travel, in the type of the products, while the next are computed.
        receivers = []
        for owned, momentum in stacks:
            owned_gradients = [gradients[name] for name in owned[strategy.group.rank]]
            directions = self._directions(owned_gradients, momentum, divisor, skipped)
            receivers.append(strategy.share_updates(directions, list(map(len, owned)), outside))

        rate_scale = rate_factor * (1 - skipped)
        updates: Tensors = {}
        for stack, receive in zip(stacks, receivers):
            size = _ADAMW_SIZE * math.sqrt(max(stack.momentum.shape[1:]))
            updates.update(zip(stack.names, receive() * (size * rate_scale).view(1, 1, 1)))
        names_by_rule: dict[Rule, list[str]] = {}
        for name in updates:
            names_by_rule.setdefault(strategy.rules[name], []).append(name)
        for rule, names in names_by_rule.items():
            moved = [weights[name] for name in names]
            if rule.weight_decay:
                torch._foreach_mul_(moved, 1 - rule.rate * rule.weight_decay * rate_scale)
            torch._foreach_add_(moved, [updates[name] for name in names], alpha=-rule.rate)

    def state_dict(self) -> dict[str, Any]:
        return {"muon_momentum": self.strategy.gather_owned(self._momenta())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        momenta, stored = self._momenta(), state.get("muon_momentum", {})
        for name in momenta.keys() & stored.keys():
            momenta[name].copy_(stored[name])

    def _momenta(self) -> Tensors:
        rank = self.strategy.group.rank
        return {name: row for owned, rows in self._stacks for name, row in zip(owned[rank], rows)}

    def _directions(
        self, gradients: list[Tensor], momentum: Tensor, divisor: Tensor, skipped: Tensor
    ) -> Tensor:
        """Update the momentum of a stack, and return its orthogonalised Nesterov direction."""
        dtype = self.strategy.task.dtype
        if not gradients:
            return momentum.to(dtype)
        # A skipped update's gradients may hold NaN, which a factor of zero would keep.
        stacked = torch.stack(gradients).div_(divisor).nan_to_num_(0, 0, 0)
        momentum.lerp_(stacked, (1 - self.decay) * (1 - skipped))
        return orthogonalise(stacked.lerp_(momentum, self.decay), dtype)
