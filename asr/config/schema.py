"""The whole config. Each setting's docstring is its entry in docs/config.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from asr.config.data import DataConfig
from asr.config.section import Probability, Section


class OptimConfig(Section):
    batch_size: PositiveInt | None = None
    """Utterances a batch, over all ranks."""
    batch_seconds: PositiveFloat | None = None
    """Seconds of padded audio a batch, over all ranks. With `batch_size`, both limits hold."""
    accumulate: PositiveInt = 1
    """Batches whose gradients make one update."""
    max_seconds_per_rank: PositiveFloat | None = None
    """The most padded audio in one forward pass. Larger shares are split into micro-batches."""
    epochs: PositiveInt
    """Passes over the training set."""
    learning_rate: NonNegativeFloat
    """The model's first rate."""
    crit_learning_rate: NonNegativeFloat | None = None
    """The criterion's first rate; by default the model's."""
    momentum: Probability = 0.0
    """SGD's momentum."""
    weight_decay: NonNegativeFloat = 0.0
    """For the model's matrices and kernels; biases, norms and the criterion get none."""
    max_grad_norm: PositiveFloat | None = None
    """Clip the joint gradient of model and criterion to this norm."""
    step_size: PositiveInt | None = None
    """Epochs between cuts of the rate. Without it, the rate is constant."""
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.5
    """What a cut multiplies the rate by."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """Of the model's products. `fp16` scales the loss; `auto` looks at the hardware."""
    compile: bool = False
    """Run the model through `torch.compile`."""
    max_skipped_in_a_row: PositiveInt = 20
    """Stop after this many updates in a row with a non-finite loss or gradient."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch_size is None and self.batch_seconds is None:
            raise ValueError("set optim.batch_size or optim.batch_seconds")
        return self


class CheckpointConfig(Section):
    every_epochs: PositiveInt | None = 1
    """Save after this many epochs. A run also saves at its start, its end and each new best."""
    every_steps: PositiveInt | None = None
    """Save after this many updates."""
    every_minutes: PositiveFloat | None = 30.0
    """Save when the last save is this old."""
    keep: PositiveInt = 3
    """How many checkpoints stay. Each of them holds the best weights so far."""


class DistributedConfig(Section):
    strategy: Literal["ddp", "zero", "fsdp"] = "ddp"
    """`zero` shards the optimiser's state, and `fsdp` the parameters and gradients too."""
    activation_checkpointing: bool = False
    """Compute each block's activations again in the backward pass, to save memory."""


class LogConfig(Section):
    every_steps: PositiveInt | None = 200
    """Log the training loss and error rates after this many updates."""
    timing_table: bool = True
    """Print each rank's phases beside the `Timing Info` line."""


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the batches, augmentation and dropout."""
    data: DataConfig
    model_type: str
    """`tds`, `tds2d` or `rnn`."""
    model: dict[str, Any]
    """The keys of that model."""
    criterion_type: str = "ctc"
    """`ctc` or `asg`."""
    criterion: dict[str, Any] = {}
    """The keys of that criterion."""
    optim: OptimConfig
    checkpoint: CheckpointConfig = CheckpointConfig()
    distributed: DistributedConfig = DistributedConfig()
    log: LogConfig = LogConfig()
