"""The models that a config can name."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from asr.config import Config
from asr.config.load import validate_entry
from asr.config.section import Condition, Plugin, Probability, Section
from asr.models import RNN, TDS, Conformer, Model, TDS2d
from asr.models.entry import ModelEntry, Odd
from asr.models.pretrained.entry import PretrainedConfig
from asr.support.errors import InputError
from asr.support.imports import make_plugin

Pair = Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]
PairOrNumber = Annotated[Pair, BeforeValidator(lambda v: [v, v] if isinstance(v, int) else v)]


class TDSGroup(Section):
    channels: PositiveInt
    """The group's width is this many times the number of features."""
    num_blocks: NonNegativeInt
    """Blocks after the group's strided convolution."""
    stride: PositiveInt = 2
    """Subsampling in time."""


class TDSConfig(ModelEntry):
    builder = TDS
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


class TDS2dConfig(ModelEntry):
    builder = TDS2d
    depth: PositiveInt
    """Planes that share a block's convolution."""
    tds_groups: Annotated[list[TDS2dGroup], Field(min_length=1)]
    kernel_size: Annotated[list[Odd], Field(min_length=2, max_length=2)]
    """As [bins, frames]."""
    dropout: Probability
    """After each convolution and linear layer."""


class RNNConfig(ModelEntry):
    builder = RNN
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


class ConformerConfig(ModelEntry):
    builder = Conformer
    free_keys = (
        *("dropout", "intermediate_layers", "intermediate_weight"),
        *("chunk_seconds", "left_seconds", "full_context_share"),
    )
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
    depthwise_subsampling: bool = False
    """Make those after the first depthwise and pointwise, which costs far less."""
    dropout: Probability = 0.1
    """After each module, and inside the feed-forward ones."""
    intermediate_layers: list[PositiveInt] = []
    """Blocks, counted from 1, whose outputs also get the criterion (intermediate CTC)."""
    intermediate_weight: Probability = 0.3
    """Their joint share of the training loss."""
    self_conditioning: bool = False
    """Add what those blocks predict to the next block's input."""
    streaming: bool = False
    """Train it for live speech too: in chunks, on features that depend on no later audio."""
    chunk_seconds: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [0.16, 1.28]
    """The range from which an update draws the size of its chunks."""
    left_seconds: Annotated[float, Field(gt=0, le=600)] = 2.56
    """How far before its chunk each block's attention reaches."""
    full_context_share: Probability = 0.5
    """The share of updates without chunks."""

    def conditions(self) -> list[Condition]:
        return [
            Condition("intermediate_weight", self.intermediate_layers, "intermediate_layers"),
            Condition("chunk_seconds left_seconds full_context_share", self.streaming, "streaming"),
        ]

    def changeable_keys(self) -> set[str]:
        fixed = {"intermediate_layers"} if self.self_conditioning else set()
        return super().changeable_keys() - fixed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % (2 * self.num_heads):
            raise ValueError(f"width must be a multiple of {2 * self.num_heads}, twice num_heads")
        if any(layer >= self.num_layers for layer in self.intermediate_layers):
            raise ValueError(f"intermediate_layers must be below num_layers, {self.num_layers}")
        if self.chunk_seconds[0] > self.chunk_seconds[1]:
            raise ValueError("chunk_seconds must give the shortest chunk first")
        if self.self_conditioning and not self.intermediate_layers:
            raise ValueError(
                "self_conditioning needs intermediate_layers. Name one, such as the middle"
            )
        return self


class PluginModel(Plugin, ModelEntry):
    # It may derive from any of ours.
    free_keys = (*ConformerConfig.free_keys, *PretrainedConfig.free_keys)

    def build(self, num_features: int, num_classes: int, download: bool = False) -> Model:
        sizes = num_features, num_classes
        return make_plugin(self.reference, "model_type", Model, *sizes, **self.options)

    def is_replayable(self, model: Model) -> bool:
        # The class itself must say so: what it adds to one of ours may read lengths on the host.
        return bool(vars(type(model)).get("replayable"))


MODELS: dict[str, type[ModelEntry]] = {
    "tds": TDSConfig,
    "tds2d": TDS2dConfig,
    "rnn": RNNConfig,
    "conformer": ConformerConfig,
    "pretrained": PretrainedConfig,
}


def model_entry(config: Config, source: str = "The config") -> ModelEntry:
    if ":" in config.model_type:
        return PluginModel(reference=config.model_type, options=config.model)
    if config.model_type == "tds2d_transducer":
        raise InputError(
            f"{source}: the tds2d_transducer model is not supported. Set model_type to tds2d, "
            "which trains with the transducer criterion."
        )
    return validate_entry(MODELS, "model", config.model_type, config.model, source)
