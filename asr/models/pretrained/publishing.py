"""Convert a pretrained model to the equivalent class of transformers, with LoRA merged."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.pretrained.adapters import LowRankLinear
from asr.models.pretrained.encoder_decoder import EncoderDecoder
from asr.models.pretrained.granite import Granite
from asr.models.pretrained.hub import Architecture, without_initialising
from asr.models.pretrained.model import Pretrained
from asr.models.pretrained.names import TRANSDUCER_NAMES, renamed
from asr.models.transducer import TransducerHead
from asr.support.errors import InputError

# Our names for the parts of a wav2vec 2.0 model, and the library's.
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
_WHISPER_NAMES = {
    "encoder.convs.0.": "encoder.conv1.",
    "encoder.convs.1.": "encoder.conv2.",
    "encoder.positions.": "encoder.embed_positions.",
    "encoder.layers.": "encoder.layers.",
    "encoder.last_norm.": "encoder.layer_norm.",
    "decoder.": "decoder.",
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
    weights, head = renamed(_merged_weights(model), _NAMES), model.linear.state_dict()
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


def with_published_head(
    model: Pretrained, transducer: TransducerHead | None, architecture: Architecture
) -> Any:
    """Convert Parakeet or Granite. Its blank is last, after any tokens that a run has added."""
    config, weights = architecture.config(), _merged_weights(model)
    size = config.vocab_size = transducer.blank + 1 if transducer else model.linear.out_features
    config.pad_token_id = size - 1
    names = {"encoder.": "encoder.", "linear.": "encoder_projector." if transducer else "ctc_head."}
    weights = renamed(weights, names)
    if transducer:
        config.blank_token_id, config.max_symbols_per_step = size - 1, transducer.max_symbols
        weights |= renamed(transducer.state_dict(), TRANSDUCER_NAMES)
        weights["joint.head.bias"] = weights["joint.head.bias"] - transducer.penalties()
    elif isinstance(model.encoder, Granite):
        config.tie_word_embeddings, config.encoder_config.vocab_size = False, size
        weights = _as_granite(weights, model.encoder, size)
    else:
        weights["ctc_head.weight"] = weights["ctc_head.weight"][..., None]

    result = without_initialising(architecture.library_class("ForCTC"), config)
    missing, unused = result.load_state_dict(weights, strict=False, assign=True)
    assert not unused and all(name.endswith("num_batches_tracked") for name in missing)
    if transducer:
        generation, outputs = result.generation_config, transducer.joiner.out_features
        generation.decoder_start_token_id = generation.pad_token_id = size - 1
        generation.suppress_tokens = list(range(size, outputs)) or None
    return result.eval()


def with_decoder(model: EncoderDecoder, architecture: Architecture) -> Any:
    """Convert Whisper."""
    result = without_initialising(
        architecture.library_class("ForConditionalGeneration"), architecture.config()
    )
    result.model.load_state_dict(renamed(_merged_weights(model), _WHISPER_NAMES), assign=True)
    result.proj_out.weight = result.model.decoder.embed_tokens.weight
    return result.eval()


def _as_granite(weights: dict[str, Tensor], encoder: Granite, size: int) -> dict[str, Tensor]:
    """Number the blocks as the library does, and give the middle classifier the head's size."""
    first = len(encoder.subsampling)
    names = {
        f"encoder.layers.{n}.": f"encoder.layers.{first + n}." for n in range(len(encoder.layers))
    }
    names["encoder.subsampling."] = "encoder.layers."
    others = {name: value for name, value in weights.items() if not name.startswith(tuple(names))}
    added = size - encoder.out.out_features
    return (
        others
        | renamed(weights, names)
        | {
            "encoder.out.weight": F.pad(encoder.out.weight, (0, 0, 0, added)),
            "encoder.out.bias": F.pad(encoder.out.bias, (0, added), value=-1e4),
            "encoder.out_mid.weight": F.pad(encoder.out_mid.weight, (0, added)),
        }
    )


def _merged_weights(model: nn.Module) -> dict[str, Tensor]:
    weights = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, LowRankLinear):
            update = weights.pop(f"{name}.lora_up.weight") @ weights.pop(f"{name}.lora_down.weight")
            weights[f"{name}.weight"] = layer.weight.detach() + update
    return weights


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
