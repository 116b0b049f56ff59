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
    """The group's width, as a multiple of the number of features."""
    num_blocks: NonNegativeInt
    """The number of blocks after the group's strided convolution."""
    stride: PositiveInt = 2
    """The factor by which the group subsamples time."""


class TDSConfig(ModelEntry):
    builder = TDS
    tds_groups: Annotated[list[TDSGroup], Field(min_length=1)]
    kernel_size: Odd
    """The size of each convolution, in frames."""
    dropout: Probability
    """The dropout rate after each convolution and linear layer."""


class TDS2dGroup(Section):
    channels: PositiveInt
    """The group's width, as a multiple of `depth`."""
    num_blocks: NonNegativeInt
    """The number of blocks after the group's strided convolution."""
    stride: Pair
    """The factors by which the group subsamples, as [bins, frames]."""


class TDS2dConfig(ModelEntry):
    builder = TDS2d
    depth: PositiveInt
    """The number of planes that share a block's convolution."""
    tds_groups: Annotated[list[TDS2dGroup], Field(min_length=1)]
    kernel_size: Annotated[list[Odd], Field(min_length=2, max_length=2)]
    """The size of each convolution, as [bins, frames]."""
    dropout: Probability
    """The dropout rate after each convolution and linear layer."""


class RNNConfig(ModelEntry):
    builder = RNN
    cell_type: Annotated[
        Literal["RNN", "GRU", "LSTM"],
        BeforeValidator(lambda v: v.upper() if isinstance(v, str) else v),
    ]
    """The kind of recurrent layer: `RNN`, `GRU` or `LSTM`, in upper or lower case."""
    hidden_size: PositiveInt
    """The number of hidden units in each direction."""
    num_layers: PositiveInt
    """The number of recurrent layers."""
    dropout: Probability = 0.0
    """The dropout rate after each convolution and between recurrent layers."""
    bidirectional: bool = False
    """Read the utterance in both directions."""
    channels: list[PositiveInt] = [8, 8]
    """The output channels of each convolution before the recurrent layers."""
    kernel_sizes: list[PairOrNumber] | None = None
    """Each convolution's kernel size, as a number or [bins, frames]. The default is 5."""
    strides: list[PairOrNumber] | None = None
    """Each convolution's stride, as a number or [bins, frames]. The default is 2."""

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
    """The number of channels in each block."""
    num_layers: PositiveInt = 12
    """The number of blocks."""
    num_heads: PositiveInt = 4
    """The number of attention heads. Each must get an even number of channels."""
    expansion: PositiveInt = 4
    """The width of the feed-forward layers, as a multiple of `width`."""
    kernel_size: Odd = 31
    """The size of the depthwise convolution, in subsampled frames."""
    subsampling: Literal[1, 2, 3, 4, 6, 8] = 4
    """The number of feature frames for each frame of emissions: 1, 2, 3, 4, 6 or 8."""
    subsampling_channels: PositiveInt = 64
    """The number of channels in the subsampling convolutions."""
    depthwise_subsampling: bool = False
    """Make subsampling convolutions after the first depthwise separable, which costs far less."""
    dropout: Probability = 0.1
    """The dropout rate after each module, and inside the feed-forward modules."""
    intermediate_layers: list[PositiveInt] = []
    """The blocks, counted from 1, whose outputs also get the criterion (intermediate CTC)."""
    intermediate_weight: Probability = 0.3
    """The intermediate layers' joint share of the training loss."""
    self_conditioning: bool = False
    """Add each intermediate layer's predictions to the next block's input."""
    streaming: bool = False
    """Train for live speech too: in chunks, on features that depend on no later audio."""
    chunk_seconds: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [0.16, 1.28]
    """The range from which an update draws the size of its chunks."""
    left_seconds: Annotated[float, Field(gt=0, le=600)] = 2.56
    """How far before its chunk each block's attention reaches, in seconds."""
    full_context_share: Probability = 0.5
    """The share of updates that train with full context, without chunks."""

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
    # A user's model may derive from any of ours.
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
