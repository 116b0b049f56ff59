"""The models that a config can name. An entry has the keys of `model`, and builds from them."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from asr.config import Config, DataConfig
from asr.config.load import validate_entry
from asr.config.section import Entry, Plugin, Probability, Section
from asr.models import RNN, TDS, Conformer, Model, TDS2d
from asr.models.base import RawAudio
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.model import Pretrained
from asr.support.errors import InputError
from asr.support.imports import make_plugin


class ModelEntry(Entry):
    """Its methods answer what the trainer must know before the model is built."""

    builder: ClassVar[Callable[..., Model]]  # Takes the numbers of features and classes, then keys.
    free_keys: ClassVar[tuple[str, ...]] = ("dropout",)

    def build(self, num_features: int, num_classes: int, download: bool = False) -> Model:
        """Without `download`, pretrained weights are left random, for a checkpoint to fill."""
        return type(self).builder(num_features, num_classes, **self.settings())

    def resolved(self, data: DataConfig, saved_keys: dict[str, Any]) -> Self:
        """With all that is left to a run's start filled in, from `saved_keys` if it continues."""
        return self

    def raw_audio(self) -> RawAudio | None:
        """How the model takes its audio, or None if it takes log-mel features."""
        return None

    def schedule_of(self, parameter: str) -> tuple[float, float]:
        """The factor on a parameter's rate, and the updates for which it stays frozen."""
        return 1.0, 0.0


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
    free_keys = ("dropout", "intermediate_layers", "intermediate_weight")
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


class PretrainedConfig(ModelEntry):
    free_keys = ("dropout", "name", "frozen", "unfreeze_after", "rate_ratio")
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

    def build(self, num_features: int, num_classes: int, download: bool = False) -> Model:
        head = self.model_dump(include={"layer", "head", "hidden_size", "num_layers", "dropout"})
        return Pretrained(
            self._architecture(), self.name if download else None, num_classes, **head
        )

    def resolved(self, data: DataConfig, saved_keys: dict[str, Any]) -> Self:
        known = self.architecture or saved_keys.get("architecture")
        entry = self.model_copy(
            update={"architecture": known or Architecture.fetch(self.name).to_json()}
        )
        if (rate := entry._architecture().sample_rate) != data.sample_rate:
            raise InputError(f"{self.name} takes audio at {rate} Hz. Set data.sample_rate to that.")
        if data.cache_features and (self._frozen_for() < math.inf or self.layer == "weighted"):
            raise InputError(
                "data.cache_features keeps one layer of an encoder that stays frozen. Turn it off "
                "to train the encoder, or to learn a weighted sum of its layers."
            )
        return entry

    def raw_audio(self) -> RawAudio:
        architecture = self._architecture()
        encoder = architecture.config()
        steps = list(zip(encoder.conv_kernel, encoder.conv_stride))
        return RawAudio(
            architecture.sample_rate, architecture.normalise, steps, encoder.hidden_size
        )

    def schedule_of(self, parameter: str) -> tuple[float, float]:
        if parameter.startswith("encoder."):
            return self.rate_ratio, self._frozen_for()
        return super().schedule_of(parameter)

    def _frozen_for(self) -> float:
        return self.unfreeze_after or (math.inf if self.frozen else 0)

    def _architecture(self) -> Architecture:
        return Architecture.from_json(self.architecture or "")


class PluginModel(Plugin, ModelEntry):
    # It may derive from any of ours.
    free_keys = (*ConformerConfig.free_keys, *PretrainedConfig.free_keys)

    def build(self, num_features: int, num_classes: int, download: bool = False) -> Model:
        sizes = num_features, num_classes
        return make_plugin(self.reference, "model_type", Model, *sizes, **self.options)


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
