"""Turn gradients into an update, deciding on the device whether to skip it."""

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from asr.config import OptimConfig
from asr.distributed.graphs import Outside
from asr.training.optim.fused import Fused
from asr.training.optim.muon import Muon
from asr.training.strategy import Strategy, Tensors

# The loss is a sum over the batch, not a mean, so the scale is lower than is usual.
_FIRST_LOSS_SCALE = 2.0**8
_STEPS_BEFORE_DOUBLING = 2000


class Optimizer:
    """SGD, AdamW or Muon, with clipping, a moving average and, for fp16, loss scaling.

    Unscaling and clipping are one divisor, which each of them applies as it reads a gradient.
    """

    def __init__(self, strategy: Strategy, config: OptimConfig) -> None:
        self.strategy, self.config = strategy, config
        parameters = self._learning()
        matrices = [name for name in parameters if strategy.rules[name].by_muon]
        others = [name for name in parameters if not strategy.rules[name].by_muon]
        self._parts: list[Muon | Fused] = [Fused(strategy, others, config)] if others else []
        if matrices:
            self._parts.append(Muon(strategy, matrices, config))
        self._average = {k: p.detach().clone() for k, p in parameters.items() if config.ema_decay}

        self.scales_loss = strategy.system.dtype == torch.float16
        first_scale = _FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.loss_scale = torch.tensor(first_scale, device=strategy.group.device)
        self._good_steps = torch.zeros_like(self.loss_scale)
        self.rate = 0.0
        # A graph would freeze a Python number, so all that changes between updates is a tensor.
        self._rate_factor, self._divisor, self._new_share = (
            torch.zeros_like(self.loss_scale) for _ in range(3)
        )

    def set_rate(self, factor: float) -> None:
        self.rate = self.config.learning_rate * factor
        self._rate_factor.fill_(factor)

    def prepare(self, divisor: float, update: int) -> None:
        """Set the divisor of the gradients, and the average's decay, for the next `step`."""
        self._divisor.fill_(divisor)
        if self.config.ema_decay:
            # A short memory at first, or the average would hold on to the random start.
            self._new_share.fill_(1 - min(self.config.ema_decay, update / (update + 9)))

    def backward(self, losses: Tensor, fits: Tensor) -> None:
        """Add the gradient of the scaled sum of the losses whose targets fit."""
        # A non-finite loss must spoil the gradient, which is what all ranks get to see.
        weights = torch.where(losses.isfinite(), self.loss_scale, torch.nan)
        losses.backward(torch.where(fits.to(losses.device, non_blocking=True), weights, 0))

    @torch.no_grad()
    def step(self, outside: Outside = operator.call) -> Tensor:
        """Apply the gradients and clear them. Return 1 if they were not finite, and so skipped."""
        parameters = self._learning()
        gradients = [weight.grad for weight in parameters.values() if weight.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        scale = self.loss_scale * self._divisor
        norm = self.strategy.whole_norm(norm) / scale
        if self.config.max_grad_norm:
            scale = scale * ((norm + 1e-6) / self.config.max_grad_norm).clamp_min(1)
        # All ranks hold the same averaged gradients, so they decide alike.
        skipped = (~norm.isfinite()).float()
        for part in self._parts:
            part.step(self._rate_factor, scale, skipped, outside)
        if self.config.ema_decay:
            _move_towards(list(self._average.values()), list(parameters.values()), self._new_share)
        if self.scales_loss:
            self._good_steps.add_(1).mul_(1 - skipped)
            grown = (self._good_steps >= _STEPS_BEFORE_DOUBLING).float()
            self.loss_scale.mul_(1 + grown - skipped / 2).clamp_(2.0**-8, 2.0**24)
            self._good_steps.mul_(1 - grown)
        self.strategy.zero_grad()
        return skipped

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """In this block the system has the moving average for its weights, if there is one."""
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    def state_dict(self) -> dict[str, Any]:
        """Whole on rank 0. All ranks must call this."""
        scaler = [self.loss_scale.item(), self._good_steps.item()] if self.scales_loss else None
        return {
            **{key: value for part in self._parts for key, value in part.state_dict().items()},
            "average": self.strategy.gather_parameters(self._average),
            "loss_scaler": scaler,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What the state lacks, as after a change of optimiser, starts afresh."""
        for part in self._parts:
            part.load_state_dict(state)
        self.strategy.take_local_parts(self._average, state.get("average", {}))
        if self.scales_loss and state.get("loss_scaler"):
            self.loss_scale.fill_(state["loss_scaler"][0])
            self._good_steps.fill_(state["loss_scaler"][1])

    def _learning(self) -> Tensors:
        """The parameters that learn now or will later."""
        rules, parameters = self.strategy.rules, self.strategy.local_parameters()
        return {name: p for name, p in parameters.items() if rules[name].frozen_for < math.inf}

    @torch.no_grad()
    def _swap_average(self) -> None:
        parameters = self._learning()
        for name, average in self._average.items():
            own = parameters[name].clone()
            parameters[name].copy_(average)
            average.copy_(own)


def _move_towards(averages: list[Tensor], weights: list[Tensor], share: Tensor) -> None:
    """averages += share * (weights - averages), in one pass over the memory.

    `_foreach_lerp_` takes one share only as a Python number. A step of SGD takes it as a tensor,
    and is this sum if the weights are the gradient to ascend and the weight decay is 1.
    """
    torch._fused_sgd_(
        averages,
        weights,
        [],
        weight_decay=1.0,
        momentum=0.0,
        lr=share,
        dampening=0.0,
        nesterov=False,
        maximize=True,
        is_first_step=False,
    )
