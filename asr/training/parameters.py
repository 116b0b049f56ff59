"""Which parameters learn, from when, and at what rate."""

import math
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from asr.config import Config
from asr.models.registry import model_entry
from asr.support.errors import InputError, shortlist
from asr.system.system import System


class Rule(NamedTuple):
    rate: float
    weight_decay: float
    frozen_for: float  # Updates; infinite for a parameter that never learns.
    by_muon: bool


def rules_for(system: System, config: Config) -> dict[str, Rule]:
    """By parameter name. The system must be as it was built, with nothing frozen by a rule yet."""
    optim, parameters = config.optim, dict(system.named_parameters())
    _check_patterns("optim.freeze", optim.freeze, list(parameters))
    _check_patterns("optim.rate_ratios", list(optim.rate_ratios), list(parameters))
    rules, model = {}, model_entry(config)
    blocks = system.model.blocks() if optim.optimizer == "muon" else []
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


def apply_freezing(system: nn.Module, rules: dict[str, Rule], updates: int) -> None:
    for name, parameter in system.named_parameters():
        parameter.requires_grad_(updates >= rules[name].frozen_for)


def _matches(name: str, pattern: str) -> bool:
    """A module's name stands for all in it, and `model.` may be left out."""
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
