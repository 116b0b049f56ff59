"""Muon (Jordan et al., 2024): a matrix's update is its momentum, made nearly orthogonal.

Each matrix belongs to one rank, which keeps its momentum and finds its update for all ranks.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr.config import OptimConfig
from asr.training.parameters import Rule
from asr.training.strategy import Strategy, Tensors

_ITERATIONS = 5
_QUINTIC = 3.4445, -4.7750, 2.0315
# Times the root of its larger side, an orthogonal matrix has about the size of an update of
# AdamW's, so that the two can share a rate and a weight decay (Liu et al., 2025).
_ADAMW_SIZE = 0.2


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iterations, which bring the singular values of each matrix near to one."""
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

    names: list[str]
    momentum: Tensor  # [matrices, rows, columns]


class Muon:
    def __init__(self, strategy: Strategy, names: list[str], config: OptimConfig) -> None:
        self.strategy, self.decay = strategy, config.muon_momentum
        group, shapes = strategy.group, strategy.shapes

        def kind(name: str) -> tuple[int, torch.Size, float]:
            return shapes[name].numel(), shapes[name], strategy.rules[name].frozen_for

        # Dealt out by size, they give each rank about the same work.
        in_order = sorted(names, key=kind)
        self._owned = [in_order[rank :: group.size] for rank in range(group.size)]
        alike: dict[object, list[str]] = {}
        for name in self._owned[group.rank]:
            alike.setdefault(kind(name), []).append(name)
        self._stacks = [
            _Stack(own, torch.zeros(len(own), *shapes[own[0]], device=group.device))
            for own in alike.values()
        ]

    def step(self, rate_factor: float, divisor: Tensor, skipped: Tensor) -> None:
        """Apply the gradients over `divisor`. If `skipped` is 1, nothing changes."""
        strategy, weights = self.strategy, self.strategy.local_parameters()
        owned = [[name for name in own if weights[name].grad is not None] for own in self._owned]
        if not any(owned):
            return
        gradients = strategy.gradients_to_owners(owned)
        whole: Tensors = {}
        for names, momentum in self._stacks:
            if names[0] in gradients:
                stacked = torch.stack([gradients[name] for name in names]).div_(divisor)
                whole.update(zip(names, self._updates(stacked, momentum, skipped)))

        updates = strategy.updates_from_owners(whole, owned)
        alike: dict[Rule, list[str]] = {}
        for name in updates:
            alike.setdefault(strategy.rules[name], []).append(name)
        for rule, names in alike.items():
            rate, moved = rule.rate * rate_factor, [weights[name] for name in names]
            if rule.weight_decay:
                torch._foreach_mul_(moved, 1 - rate * rule.weight_decay * (1 - skipped))
            torch._foreach_add_(moved, [updates[name] for name in names], alpha=-rate)

    def state_dict(self) -> dict[str, Any]:
        return {"muon_momentum": self.strategy.gather_owned(self._momenta())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        momenta, stored = self._momenta(), state.get("muon_momentum", {})
        for name in momenta.keys() & stored.keys():
            momenta[name].copy_(stored[name])

    def _momenta(self) -> Tensors:
        return {name: row for names, rows in self._stacks for name, row in zip(names, rows)}

    def _updates(self, gradients: Tensor, momentum: Tensor, skipped: Tensor) -> Tensor:
        gradients.nan_to_num_(0, 0, 0)  # In a skipped update, whose factors of zero would keep NaN.
        momentum.lerp_(gradients, (1 - self.decay) * (1 - skipped))
        nesterov = gradients.lerp_(momentum, self.decay)
        size = _ADAMW_SIZE * math.sqrt(max(momentum.shape[1:]))
        directions = orthogonalise(nesterov, self.strategy.system.dtype)
        return directions.float().mul_(size * (1 - skipped))
