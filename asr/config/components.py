"""The keys of `model` and `criterion`, for each type."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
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


MODELS: dict[str, type[Section]] = {"tds": TDSConfig, "tds2d": TDS2dConfig, "rnn": RNNConfig}
CRITERIA: dict[str, type[Section]] = {"ctc": CTCConfig, "asg": ASGConfig}
