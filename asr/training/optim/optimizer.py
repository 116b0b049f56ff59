"""Turn gradients into an update at the schedule's rate. The device decides whether to skip it."""

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from asr.config import OptimConfig
from asr.distributed.device import copy_to_host
from asr.distributed.graphs import Outside
from asr.runs.progress import Progress
from asr.training.optim.muon import Muon
from asr.training.strategy import Strategy, Tensors

# The loss is a sum over the batch, not a mean, so the scale is lower than is usual.
_FIRST_LOSS_SCALE = 2.0**8
_STEPS_BEFORE_DOUBLING = 2000
# The tensors of a parameter's shape: a checkpoint's name for them, and PyTorch's.
_SGD_SLOTS = {"momentum": "momentum_buffer"}
_ADAMW_SLOTS = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"}


class Optimizer:
    """SGD, AdamW or Muon, with clipping, a moving average and, for fp16, loss scaling.

    Unscaling and clipping are one divisor, which each of them applies as it reads a gradient.
    """

    def __init__(self, strategy: Strategy, config: OptimConfig) -> None:
        self.strategy, self.config = strategy, config
        parameters = self._trainable()
        matrices = [name for name in parameters if strategy.rules[name].by_muon]
        others = [name for name in parameters if not strategy.rules[name].by_muon]
        self._parts: list[Muon | Fused] = [Fused(strategy, others, config)] if others else []
        if matrices:
            self._parts.append(Muon(strategy, matrices, config))
        self._average = {k: p.detach().clone() for k, p in parameters.items() if config.ema_decay}

        self.scales_loss = strategy.task.dtype == torch.float16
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
        parameters = self._trainable()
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
        """Give the task the moving average for its weights in this block, if there is one."""
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state on rank 0, uncopied on a CPU. All ranks must call this."""
        scaler = [self.loss_scale.item(), self._good_steps.item()] if self.scales_loss else None
        return {
            **{key: value for part in self._parts for key, value in part.state_dict().items()},
            "average": self.strategy.gather_parameters(self._average),
            "loss_scaler": scaler,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a state. What it lacks, as after a change of optimiser, starts afresh."""
        for part in self._parts:
            part.load_state_dict(state)
        self.strategy.take_local_parts(self._average, state.get("average", {}))
        if self.scales_loss and state.get("loss_scaler"):
            self.loss_scale.fill_(state["loss_scaler"][0])
            self._good_steps.fill_(state["loss_scaler"][1])

    def _trainable(self) -> Tensors:
        """Return the parameters that learn now or will later."""
        rules, parameters = self.strategy.rules, self.strategy.local_parameters()
        return {name: p for name, p in parameters.items() if rules[name].frozen_for < math.inf}

    @torch.no_grad()
    def _swap_average(self) -> None:
        parameters = self._trainable()
        for name, average in self._average.items():
            weight = parameters[name].clone()
            parameters[name].copy_(average)
            average.copy_(weight)


def _move_towards(averages: list[Tensor], weights: list[Tensor], share: Tensor) -> None:
    """Compute averages += share * (weights - averages), in one pass over the memory.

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


class Fused:
    """Steps PyTorch's fused SGD or AdamW, and stores its state by parameter name."""

    def __init__(self, strategy: Strategy, names: list[str], config: OptimConfig) -> None:
        self.strategy = strategy
        parameters, is_adam = strategy.local_parameters(), config.optimizer != "sgd"
        members: dict[tuple[float, float], list[Tensor]] = {}
        for name in names:
            members.setdefault(strategy.rules[name][:2], []).append(parameters[name])
        groups = [
            {"params": weights, "top_rate": rate, "weight_decay": decay}
            for (rate, decay), weights in members.items()
        ]
        kind = torch.optim.AdamW if is_adam else torch.optim.SGD
        adam_settings = {"betas": tuple(map(float, config.betas)), "eps": config.epsilon}
        settings = adam_settings if is_adam else {"momentum": config.momentum}
        self._outer, self._local = strategy.optimizers(kind, groups, lr=0.0, fused=True, **settings)

        # Left to the kernel, momentum is uninitialised memory if the first update is skipped.
        local = {weight for group in self._local.param_groups for weight in group["params"]}
        held, states = {name: p for name, p in parameters.items() if p in local}, self._local.state
        self._slots = {
            slot: {name: states[p].setdefault(key, torch.zeros_like(p)) for name, p in held.items()}
            for slot, key in (_ADAMW_SLOTS if is_adam else _SGD_SLOTS).items()
            if is_adam or config.momentum
        }
        self._steps = {
            name: states[p].setdefault("step", p.new_zeros(()))
            for name, p in held.items()
            if is_adam
        }

    def step(self, rate_factor: Tensor, divisor: Tensor, skipped: Tensor, outside: Outside) -> None:
        rates = [group["top_rate"] * rate_factor for group in self._outer.param_groups]

        def update() -> None:
            # AdamW wants this flag in a capture, and warns of it elsewhere. The kernel is the same.
            is_captured = divisor.is_cuda and torch.cuda.is_current_stream_capturing()
            for group, rate in zip(self._outer.param_groups, rates):
                group["lr"], group["capturable"] = rate, is_captured
            self._local.grad_scale, self._local.found_inf = divisor, skipped
            self._outer.step()

        if self._outer is self._local:
            update()
        else:  # ZeRO's step ends with a broadcast.
            outside(update)

    def state_dict(self) -> dict[str, Any]:
        strategy = self.strategy
        counts = {name: step.item() for name, step in copy_to_host(self._steps).items()}
        steps = strategy.group.gather(counts)
        return {
            **{slot: strategy.gather_state(tensors) for slot, tensors in self._slots.items()},
            "steps": {name: count for part in steps for name, count in part.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for slot, tensors in self._slots.items():
            self.strategy.take_local_parts(tensors, state.get(slot, {}))
        for name, step in self._steps.items():
            step.fill_(state.get("steps", {}).get(name, 0))


def rate_factor(config: OptimConfig, progress: Progress, updates_per_epoch: int) -> float:
    """Return the share of the highest rate at which the next update runs."""
    done, floor = progress.updates, config.min_rate_ratio
    # Epochs may differ in their number of batches, so those to come are taken to be like this one.
    to_come = ((config.epochs or math.inf) - progress.epoch) * updates_per_epoch - progress.position
    total, warmup = min(done + to_come, config.max_steps or math.inf), config.warmup_steps
    if config.max_warmup_share is not None:
        warmup = min(warmup, int(config.max_warmup_share * total))
    warm = min((done + 1) / max(warmup, 1), 1)
    if config.schedule == "plateau":
        return warm * max(config.gamma**progress.cuts, floor)
    if config.schedule == "step":
        cuts = progress.epoch // config.step_size if config.step_size else 0
        return warm * max(config.gamma**cuts, floor)
    spent = min(max(done - warmup, 0) / max(total - warmup, 1), 1)
    left = 1 - spent if config.schedule == "linear" else (1 + math.cos(math.pi * spent)) / 2
    return warm * (floor + (1 - floor) * left)
