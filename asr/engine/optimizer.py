"""Turn gradients into an update, deciding on the device whether to skip it."""

from typing import Any

import torch
from torch import Tensor

from asr.config import OptimConfig
from asr.engine.strategy import Strategy

# The loss is a sum over the batch, not a mean, so the scale is lower than is usual.
_FIRST_LOSS_SCALE = 2.0**8
_STEPS_BEFORE_DOUBLING = 2000


class Optimizer:
    """Fused SGD with StepLR, clipping and, for fp16, loss scaling.

    Unscaling and clipping are one divisor, which the fused kernel applies as it reads a gradient.
    """

    def __init__(self, strategy: Strategy, config: OptimConfig) -> None:
        self.strategy, self.config = strategy, config
        parameters = strategy.local_parameters()
        self._sgd, self._local = strategy.optimizers(
            _groups(parameters, config), lr=0.0, momentum=config.momentum, fused=True
        )
        # Left to the kernel, momentum is uninitialised memory if the first update is skipped.
        held = {id(p) for group in self._local.param_groups for p in group["params"]}
        self._momenta = {
            name: self._local.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
            for name, p in parameters.items()
            if config.momentum and id(p) in held
        }
        self.scales_loss = strategy.system.dtype == torch.float16
        first_scale = _FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.loss_scale = torch.tensor(first_scale, device=strategy.group.device)
        self._good_steps = torch.zeros_like(self.loss_scale)
        self.rate = 0.0

    def set_epoch(self, epoch: int) -> None:
        """The schedule is a function of the epoch, counted from 0, and has no other state."""
        config = self.config
        factor = config.gamma ** (epoch // config.step_size) if config.step_size else 1.0
        self.rate = config.learning_rate * factor
        for group in self._sgd.param_groups:
            group["lr"] = group["first_rate"] * factor

    @torch.no_grad()
    def step(self, divisor: float) -> Tensor:
        """Apply the gradients over `divisor`. Return 1 if they were not finite, and so skipped."""
        gradients = [
            p.grad for p in self.strategy.local_parameters().values() if p.grad is not None
        ]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        scale = self.loss_scale * divisor
        norm = self.strategy.whole_norm(norm) / scale
        if self.config.max_grad_norm:
            scale = scale * ((norm + 1e-6) / self.config.max_grad_norm).clamp_min(1)
        # All ranks hold the same averaged gradients, so they decide alike.
        skipped = (~norm.isfinite()).float()
        self._local.grad_scale, self._local.found_inf = scale, skipped
        self._sgd.step()
        if self.scales_loss:
            self._good_steps.add_(1).mul_(1 - skipped)
            grown = (self._good_steps >= _STEPS_BEFORE_DOUBLING).float()
            self.loss_scale.mul_(1 + grown - skipped / 2).clamp_(2.0**-8, 2.0**24)
            self._good_steps.mul_(1 - grown)
        return skipped

    def zero_grad(self) -> None:
        for parameter in self.strategy.trained:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Whole on rank 0. All ranks must call this."""
        scaler = [self.loss_scale.item(), self._good_steps.item()] if self.scales_loss else None
        return {"momentum": self.strategy.gather_state(self._momenta), "loss_scaler": scaler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, momentum in self._momenta.items():
            if name in state["momentum"]:
                momentum.copy_(self.strategy.local_part(state["momentum"][name]))
        if self.scales_loss and state["loss_scaler"]:
            self.loss_scale.fill_(state["loss_scaler"][0])
            self._good_steps.fill_(state["loss_scaler"][1])


def _groups(parameters: dict[str, Tensor], config: OptimConfig) -> list[dict[str, Any]]:
    members: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in parameters.items():
        if name.startswith("criterion."):
            own_rate = config.crit_learning_rate
            settings = config.learning_rate if own_rate is None else own_rate, 0.0
        else:
            settings = config.learning_rate, config.weight_decay * (parameter.dim() > 1)
        members.setdefault(settings, []).append(parameter)
    return [
        {"params": group, "first_rate": rate, "weight_decay": decay}
        for (rate, decay), group in members.items()
    ]
