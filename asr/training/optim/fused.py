"""PyTorch's fused SGD and AdamW, whose kernels take the rate, divisor and skip as tensors."""

from typing import Any

import torch
from torch import Tensor

from asr.config import OptimConfig
from asr.distributed.device import copy_to_host
from asr.distributed.graphs import Outside
from asr.training.strategy import Strategy

# The tensors of a parameter's shape: a checkpoint's name for them, and PyTorch's.
_SGD_SLOTS = {"momentum": "momentum_buffer"}
_ADAMW_SLOTS = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"}


class Fused:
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
        kind, settings = _kind(config)
        self._outer, self._local = strategy.optimizers(kind, groups, lr=0.0, fused=True, **settings)

        # Left to the kernel, momentum is uninitialised memory if the first update is skipped.
        ours = {id(weight) for group in self._local.param_groups for weight in group["params"]}
        held = {name: (p, self._local.state[p]) for name, p in parameters.items() if id(p) in ours}
        self._slots = {
            slot: {
                name: state.setdefault(key, torch.zeros_like(p))
                for name, (p, state) in held.items()
            }
            for slot, key in (_ADAMW_SLOTS if is_adam else _SGD_SLOTS).items()
            if is_adam or config.momentum
        }
        self._steps = {
            name: state.setdefault("step", p.new_zeros(()))
            for name, (p, state) in held.items()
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


def _kind(config: OptimConfig) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    if config.optimizer == "sgd":
        return torch.optim.SGD, {"momentum": config.momentum}
    return torch.optim.AdamW, {"betas": tuple(map(float, config.betas)), "eps": config.epsilon}
