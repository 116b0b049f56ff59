"""Map the names of a transducer's weights between transformers' classes and ours."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

TRANSDUCER_NAMES = {
    "predictor.embedding.": "decoder.embedding.",
    "predictor.lstm.": "decoder.lstm.",
    "predictor.projection.": "decoder.decoder_projector.",
    "joiner.": "joint.head.",
}


def renamed(weights: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    """Return the weights whose names have one of these prefixes, each under its new prefix."""
    return {
        new + name.removeprefix(old): value
        for name, value in weights.items()
        for old, new in prefixes.items()
        if name.startswith(old)
    }


def transducer_weights(source: Any) -> dict[str, Tensor]:
    """Return a published predictor and joiner under the names of `TransducerHead`."""
    return renamed(source.state_dict(), {theirs: ours for ours, theirs in TRANSDUCER_NAMES.items()})
