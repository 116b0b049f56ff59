"""Decide which parameters learn, from when and how fast, and which layers compile or rerun."""

import functools
import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asr.config import Config
from asr.models.recurrent import run_recurrent
from asr.models.registry import model_entry
from asr.support.errors import InputError, shortlist
from asr.tasks.task import Task

_MAX_COMPILATIONS = (
    64  # One `forward` compiles anew for each width and mode, and for a batch of one.
)


class Rule(NamedTuple):
    rate: float
    weight_decay: float
    frozen_for: float  # In updates. It is infinite for a parameter that never learns.
    by_muon: bool


def rules_for(task: Task, config: Config) -> dict[str, Rule]:
    """Return each parameter's rule by name. Call it before any rule has frozen a parameter."""
    optim, parameters = config.optim, dict(task.named_parameters())
    _check_patterns("optim.freeze", optim.freeze, list(parameters))
    _check_patterns("optim.rate_ratios", list(optim.rate_ratios), list(parameters))
    rules, model = {}, model_entry(config)
    blocks = task.blocks() if optim.optimizer == "muon" else []
    layers = [
        layer for block in blocks for layer in block.modules() if type(layer) is not nn.Embedding
    ]
    matrices = {
        weight for layer in layers for weight in layer.parameters(False) if weight.dim() == 2
    }
    for name, parameter in parameters.items():
        rate, decay, frozen_for = optim.learning_rate, 0.0, 0.0
        if name.startswith("model."):
            ratio, frozen_for = model.schedule_of(name.removeprefix("model."))
            rate, decay = rate * ratio, optim.weight_decay if parameter.dim() > 1 else 0.0
        elif name.startswith("head."):
            decay = optim.weight_decay if parameter.dim() > 1 else 0.0
        elif optim.crit_learning_rate is not None:
            rate = optim.crit_learning_rate
        if not parameter.requires_grad or any(_matches(name, pattern) for pattern in optim.freeze):
            frozen_for = math.inf
        ratios = (ratio for pattern, ratio in optim.rate_ratios.items() if _matches(name, pattern))
        rules[name] = Rule(rate * next(ratios, 1.0), decay, frozen_for, parameter in matrices)
    if all(rule.frozen_for for rule in rules.values()):
        raise InputError("optim.freeze leaves no parameter to train. Narrow its patterns.")
    kinds = {rule.by_muon for rule in rules.values() if rule.frozen_for < math.inf}
    if optim.optimizer == "muon" and True not in kinds:
        raise InputError(
            "optim.optimizer: muon trains the matrices in a model's blocks, and none of this "
            "model's learns. Set it to adamw."
        )
    return rules


def apply_freezing(task: nn.Module, rules: dict[str, Rule], updates: int) -> None:
    for name, parameter in task.named_parameters():
        parameter.requires_grad_(updates >= rules[name].frozen_for)


def _matches(name: str, pattern: str) -> bool:
    """Match a parameter's name. A module's name matches all in it, and `model.` may be left out."""
    names = (name, name.removeprefix("model."))
    return any(
        fnmatchcase(candidate, form) for candidate in names for form in (pattern, f"{pattern}.*")
    )


def _check_patterns(key: str, patterns: list[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            modules = dict.fromkeys(".".join(name.split(".")[:3]) for name in names)
            raise InputError(
                f"{key}: {pattern} matches no parameter. Their names start with "
                f"{shortlist(modules, 12)}."
            )


def prepare_layers(task: Task, config: Config) -> None:
    """Compile and checkpoint layers. Replacing methods, not modules, keeps parameters' names."""
    for layer in task.modules():
        if isinstance(layer, nn.RNNBase):
            layer.forward = functools.partial(run_recurrent, layer.forward)
    if config.optim.compile:
        # Parts of one width share their code, and the hooks of DDP and FSDP run between them.
        torch._dynamo.config.recompile_limit = _MAX_COMPILATIONS
        for part, method in task.model.methods_to_compile():
            setattr(part, method, _compiled(getattr(part, method)))
    if config.distributed.activation_checkpointing:
        for block in task.blocks():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(forward, dynamic=True)

    def call(*arguments: Any, **named: Any) -> Any:
        for value in (*arguments, *named.values()):
            if isinstance(value, Tensor) and value.dim() > 2 and value.requires_grad:
                # Or a length that happens to equal the width would be tied to it.
                torch._dynamo.mark_static(value, value.dim() - 1)
        return compiled(*arguments, **named)

    return call
