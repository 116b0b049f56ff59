"""Convert a model of the wav2vec 2.0 family to the equivalent transformers class for CTC."""

from typing import Any

import torch
from torch import Tensor

from asr.models.pretrained.adapters import LowRankLinear
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.model import Pretrained
from asr.support.errors import InputError

# Our names for a model's parts, and the library's.
_NAMES = {
    "encoder.convs.": "feature_extractor.conv_layers.",
    "encoder.projection.": "feature_projection.",
    "encoder.positions.": "encoder.pos_conv_embed.",
    "encoder.layers.": "encoder.layers.",
    "encoder.first_norm.": "encoder.layer_norm.",
    "encoder.last_norm.": "encoder.layer_norm.",
    "length_adapter.projection.0.": "adapter.proj.",
    "length_adapter.projection.1.": "adapter.proj_layer_norm.",
    "length_adapter.layers.": "adapter.layers.",
}


def for_ctc(model: Pretrained, architecture: Architecture) -> Any:
    """Convert the model. A new linear head reads normalised states, and the library's does not.

    So that norm is made of parts that the library does have.
    """
    config = architecture.config()
    depth = len(model.encoder.layers)
    is_whole = depth == config.num_hidden_layers
    config.num_hidden_layers, config.vocab_size = depth, model.linear.out_features
    config.pad_token_id = config.vocab_size - 1
    config.bos_token_id = config.eos_token_id = None
    weights, head = _base_weights(model), model.linear.state_dict()
    bottlenecks = [value for key, value in weights.items() if "adapter_layer.linear_1.b" in key]
    if bottlenecks:
        config.adapter_attn_dim = len(bottlenecks[0])

    silenced = ""
    if not model.length_adapter:
        config.add_adapter = False
        if not config.do_stable_layer_norm:  # A further layer that adds nothing is its two norms.
            config.num_hidden_layers, silenced = depth + 1, f"encoder.layers.{depth}."
        elif is_whole:  # Otherwise the encoder's last norm is free, and starts as a plain one.
            _normalise_in_adapter(config, weights, head, architecture.family)

    result = architecture.library_class("ForCTC")(config)
    if silenced:
        for name, parameter in result.base_model.named_parameters():
            if name.startswith(silenced) and "layer_norm" not in name:
                parameter.detach().zero_()
    unused = result.base_model.load_state_dict(weights, strict=False).unexpected_keys
    assert not unused, unused
    result.lm_head.load_state_dict(head)
    return result.eval()


def _base_weights(model: Pretrained) -> dict[str, Tensor]:
    weights = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, LowRankLinear):
            update = weights.pop(f"{name}.lora_up.weight") @ weights.pop(f"{name}.lora_down.weight")
            weights[f"{name}.weight"] = layer.weight.detach() + update
    return {
        library_prefix + name.removeprefix(our_prefix): value
        for name, value in weights.items()
        for our_prefix, library_prefix in _NAMES.items()
        if name.startswith(our_prefix)
    }


def _normalise_in_adapter(
    config: Any, weights: dict[str, Tensor], head: dict[str, Tensor], family: str
) -> None:
    """Use the adapter's norm, which exists only if the width changes, so double each channel."""
    if family == "hubert":
        raise InputError(
            "transformers' large HuBERT has no place for the norm that our linear head reads its "
            "last layer through. Use --format onnx, or train on an earlier model.layer."
        )
    config.add_adapter, config.num_adapter_layers = True, 0
    config.output_hidden_size = 2 * config.hidden_size
    weights["adapter.proj.weight"] = torch.eye(config.hidden_size).repeat(2, 1)
    weights["adapter.proj.bias"] = torch.zeros(config.output_hidden_size)
    head["weight"] = head["weight"].repeat(1, 2) / 2
