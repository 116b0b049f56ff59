"""`optim.compile`: compile a model for any batch size and length."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from asr.models import Model

# Inductor's backward pass of a convolution is tied to one shape, and a recurrent layer cannot be
# traced. Both would only be handed to a library anyway.
_LEFT_OUT = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)
_VARIANTS = 64  # Of one `forward`: widths, modes, and a batch of one.


def compile_model(model: Model) -> None:
    """Parts of one width share their code, and the hooks of DDP and FSDP run between them."""
    torch._dynamo.config.recompile_limit = _VARIANTS
    for block in model.blocks() or [model]:
        for part in _compilable(block):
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
