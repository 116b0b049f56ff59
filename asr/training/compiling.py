"""What is done to a model's parts before the ranks share it: compiling and recomputing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asr.config import Config
from asr.models import Model
from asr.models.recurrent import run_recurrent

_VARIANTS = 64  # Of one `forward`: widths, modes, and a batch of one.


def prepare_model(model: Model, config: Config) -> None:
    """Replacing methods, not modules, keeps the parameters' names."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.forward = functools.partial(run_recurrent, layer.forward)
    if config.optim.compile:
        # Parts of one width share their code, and the hooks of DDP and FSDP run between them.
        torch._dynamo.config.recompile_limit = _VARIANTS
        for part, method in model.methods_to_compile():
            setattr(part, method, _compiled(getattr(part, method)))
    if config.distributed.activation_checkpointing:
        for block in model.blocks():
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
