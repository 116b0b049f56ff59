"""What is done to a model's parts before the ranks share it: compiling and recomputing."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from asr.config import Config
from asr.models import Model
from asr.models.conformer import ConformerBlock
from asr.models.recurrent import run_recurrent
from asr.models.tds import TDSBlock

# Inductor's backward pass of a convolution is tied to one shape, and a recurrent layer cannot be
# traced. Both would only be handed to a library anyway.
_LEFT_OUT = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_VARIANTS = 64  # Of one `forward`: widths, modes, and a batch of one.


def prepare_model(model: Model, config: Config) -> None:
    """Replacing methods, not modules, keeps the parameters' names."""
    if not config.has_built_in_model:
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                layer.forward = functools.partial(run_recurrent, layer.forward)
    if config.optim.compile:
        _compile(model)
    if config.distributed.activation_checkpointing:
        for block in model.blocks():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _compile(model: Model) -> None:
    """Parts of one width share their code, and the hooks of DDP and FSDP run between them."""
    torch._dynamo.config.recompile_limit = _VARIANTS
    for block in model.blocks() or [model]:
        if isinstance(block, TDSBlock):
            block.after_convolution = _compiled(block.after_convolution)  # type: ignore[method-assign]
            continue
        # A conformer's convolution is a fused layer, so its block compiles whole.
        for part in [block] if isinstance(block, ConformerBlock) else _compilable(block):
            part.forward = _compiled(part.forward)


def _compilable(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if is_list or any(isinstance(each, _LEFT_OUT) for each in module.modules()):
        for child in module.children():
            yield from _compilable(child)
    elif list(module.parameters()):
        yield module


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(forward, dynamic=True)

    def call(*arguments: Any, **named: Any) -> Any:
        for each in (*arguments, *named.values()):
            if isinstance(each, Tensor) and each.dim() > 2 and each.requires_grad:
                # Or a length that happens to equal the width would be tied to it.
                torch._dynamo.mark_static(each, each.dim() - 1)
        return compiled(*arguments, **named)

    return call
