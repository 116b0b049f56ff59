"""The keys of `model` and `criterion`, for each type."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from asr.config.section import Probability, Section


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError(f"it must be odd to keep a block's shape, such as {size + 1}")
    return size


Odd = Annotated[PositiveInt, AfterValidator(_odd)]
Pair = Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]
PairOrNumber = Annotated[Pair, BeforeValidator(lambda v: [v, v] if isinstance(v, int) else v)]


class TDSGroup(Section):
    channels: PositiveInt
    """The group's width is this many times the number of features."""
    num_blocks: NonNegativeInt
    """Blocks after the group's strided convolution."""
    stride: PositiveInt = 2
    """Subsampling in time."""


class TDSConfig(Section):
    tds_groups: Annotated[list[TDSGroup], Field(min_length=1)]
    kernel_size: Odd
    """In frames."""
    dropout: Probability
    """After each convolution and linear layer."""


class TDS2dGroup(Section):
    channels: PositiveInt
    """The group's width is this many times `depth`."""
    num_blocks: NonNegativeInt
    """Blocks after the group's strided convolution."""
    stride: Pair
    """Subsampling as [bins, frames]."""


class TDS2dConfig(Section):
    depth: PositiveInt
    """Planes that share a block's convolution."""
    tds_groups: Annotated[list[TDS2dGroup], Field(min_length=1)]
    kernel_size: Annotated[list[Odd], Field(min_length=2, max_length=2)]
    """As [bins, frames]."""
    dropout: Probability
    """After each convolution and linear layer."""


class RNNConfig(Section):
    cell_type: Annotated[
        Literal["RNN", "GRU", "LSTM"],
        BeforeValidator(lambda v: v.upper() if isinstance(v, str) else v),
    ]
    """In either case."""
    hidden_size: PositiveInt
    """Units a direction."""
    num_layers: PositiveInt
    """Recurrent layers."""
    dropout: Probability = 0.0
    """After each convolution and between recurrent layers."""
    bidirectional: bool = False
    """Read the utterance in both directions."""
    channels: list[PositiveInt] = [8, 8]
    """One convolution each."""
    kernel_sizes: list[PairOrNumber] | None = None
    """A number or [bins, frames] a convolution; 5 by default."""
    strides: list[PairOrNumber] | None = None
    """A number or [bins, frames] a convolution; 2 by default."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, sizes in [("kernel_sizes", self.kernel_sizes), ("strides", self.strides)]:
            if sizes is not None and len(sizes) != len(self.channels):
                raise ValueError(f"{name} needs {len(self.channels)} entries, as channels has")
        return self


class ConformerConfig(Section):
    width: PositiveInt = 256
    """Channels of each block."""
    num_layers: PositiveInt = 12
    """Blocks."""
    num_heads: PositiveInt = 4
    """Attention heads, each of an even number of channels."""
    expansion: PositiveInt = 4
    """The feed-forward layers are this many times as wide."""
    kernel_size: Odd = 31
    """Of the depthwise convolution, in subsampled frames."""
    subsampling: Literal[1, 2, 3, 4, 6, 8] = 4
    """Feature frames to one frame of emissions: 1, 2, 3, 4, 6 or 8."""
    subsampling_channels: PositiveInt = 64
    """Of the convolutions that subsample."""
    dropout: Probability = 0.1
    """After each module, and inside the feed-forward ones."""
    intermediate_layers: list[PositiveInt] = []
    """Blocks, counted from 1, whose outputs also get the criterion (intermediate CTC)."""
    intermediate_weight: Probability = 0.3
    """Their joint share of the training loss."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % (2 * self.num_heads):
            raise ValueError(f"width must be a multiple of {2 * self.num_heads}, twice num_heads")
        if any(layer >= self.num_layers for layer in self.intermediate_layers):
            raise ValueError(f"intermediate_layers must be below num_layers, {self.num_layers}")
        return self


class PretrainedConfig(Section):
    name: Annotated[str, Field(min_length=1)]
    """A wav2vec 2.0, HuBERT or WavLM model: its Hugging Face name, or a folder."""
    layer: NonNegativeInt | Literal["last", "weighted"] = "last"
    """What the head reads: `last`, a layer's number (0 is the first one's input) or `weighted`."""
    head: Literal["linear", "blstm"] = "linear"
    """`linear` or `blstm`."""
    hidden_size: PositiveInt = 256
    """The BLSTM's units a direction."""
    num_layers: PositiveInt = 2
    """The BLSTM's layers."""
    dropout: Probability = 0.1
    """In the head. An encoder that is trained has it too."""
    frozen: bool = True
    """Keep the encoder as it is. Its convolutions stay frozen in any case."""
    unfreeze_after: PositiveInt | None = None
    """Keep the encoder frozen for this many updates, and then train it."""
    rate_ratio: NonNegativeFloat = 1.0
    """The encoder's rate over the head's."""
    architecture: str | None = None
    """Filled in when a run starts, so that its folder needs no download."""


class CTCConfig(Section):
    use_pt: bool = False
    """Take the loss from PyTorch's own kernel."""


class ASGConfig(Section):
    num_replabels: NonNegativeInt = 1
    """Labels that stand for one, two, ... more of the token before."""
    use_garbage: bool = True
    """Put a garbage label before, between and after the target's labels."""
    self_loop: float = 0.0
    """The first score of staying in a class, as wav2letter's `transdiag`."""


class TransducerConfig(Section):
    blank: Literal["none", "optional", "forced"] = "none"
    """Whether a blank may (`optional`) or must (`forced`) stand around the pieces."""
    allow_repeats: bool = True
    """With false, which needs an optional blank, a blank must part equal pieces."""
    ngram: Literal[0, 1, 2] = 0
    """The order of the learned scores over frame labels: 0, 1 or 2."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_graphs(cls, keys: dict[str, object]) -> dict[str, object]:
        if keys.get("transitions") is not None:
            raise ValueError(
                "a transitions graph file is not supported. Remove criterion.transitions; "
                "criterion.ngram 1 or 2 learns dense scores instead"
            )
        return {key: value for key, value in keys.items() if key != "transitions"}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.allow_repeats and self.blank != "optional":
            raise ValueError('allow_repeats false needs blank "optional"')
        return self


MODELS: dict[str, type[Section]] = {
    "tds": TDSConfig,
    "tds2d": TDS2dConfig,
    "rnn": RNNConfig,
    "conformer": ConformerConfig,
    "pretrained": PretrainedConfig,
}
CRITERIA: dict[str, type[Section]] = {
    "ctc": CTCConfig,
    "asg": ASGConfig,
    "transducer": TransducerConfig,
}
