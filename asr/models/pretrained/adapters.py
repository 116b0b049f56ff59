"""Adapters are small layers that learn inside a frozen encoder: LoRA, and MMS's bottlenecks."""

import importlib
from collections.abc import Iterable
from types import SimpleNamespace

import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.pretrained.encoder import Encoder
from asr.support.errors import InputError

_BOTTLENECK = "adapter_layer"  # A bottleneck's name in transformers' layers.
_BOTTLENECK_WIDTH = 16  # As in MMS.


class LowRankLinear(nn.Module):
    """A linear layer plus a low-rank one that starts at zero (LoRA, Hu et al., 2021)."""

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.lora_down = nn.Linear(linear.in_features, rank, bias=False)
        self.lora_up = nn.Linear(rank, linear.out_features, bias=False)
        nn.init.zeros_(self.lora_up.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight, self.bias) + self.lora_up(self.lora_down(hidden))


def add_low_rank(
    encoder: Encoder, rank: int, first: int | None, others: Iterable[nn.Module] = ()
) -> None:
    """Add adapters to `others`, and to the layers from the `first` on or wherever they can go."""
    parts = encoder.low_rank_parts() if first is None else list(encoder.layers)[first:]
    for part in [*parts, *others]:
        for name, layer in list(part.named_modules()):
            if isinstance(layer, nn.Linear) and not is_bottleneck(name):
                part.set_submodule(name, LowRankLinear(layer, rank))


def add_bottlenecks(encoder: Encoder, first: int | None) -> None:
    """Add a bottleneck (Pratap et al., 2023) to each layer without one. It adds zero at first."""
    library = importlib.import_module("transformers.models.wav2vec2.modeling_wav2vec2")
    sizes = SimpleNamespace(adapter_attn_dim=_BOTTLENECK_WIDTH, hidden_size=encoder.width)
    for layer in list(encoder.layers)[first:]:
        if not hasattr(layer, _BOTTLENECK):
            raise InputError(
                "model.adapters is for encoders of the shape of MMS and XLS-R. For this one, set "
                "model.lora_rank."
            )
        if getattr(layer, _BOTTLENECK) is None:
            bottleneck = library.Wav2Vec2AttnAdapterLayer(sizes)
            for parameter in bottleneck.linear_2.parameters():
                nn.init.zeros_(parameter)
            setattr(layer, _BOTTLENECK, bottleneck)


def is_bottleneck(name: str) -> bool:
    return _BOTTLENECK in name.split(".")
