"""The `optim` section."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from asr.config.section import Probability, Section, Share, Words


def _limit(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            f'it must be a positive number of seconds or "auto", not {value}'
        ) from None


class OptimConfig(Section):
    batch_size: PositiveInt | None = None
    """Utterances a batch, over all ranks."""
    batch_seconds: PositiveFloat | None = None
    """Seconds of padded audio a batch, over all ranks. With `batch_size`, both limits hold."""
    accumulate: PositiveInt = 1
    """Batches whose gradients make one update."""
    max_seconds_per_rank: Annotated[
        PositiveFloat | Literal["auto"] | None, WrapValidator(_limit)
    ] = None
    """The most padded audio in one pass; larger shares are split. `auto` finds what fits."""
    epochs: PositiveInt | None = None
    """The budget in passes over the training set."""
    max_steps: PositiveInt | None = None
    """The budget in updates. With `epochs`, the run ends when either is spent."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """`sgd`, `adamw`, or `muon` for the blocks' matrices with AdamW for the rest."""
    learning_rate: NonNegativeFloat
    """The model's highest rate."""
    crit_learning_rate: NonNegativeFloat | None = None
    """The criterion's highest rate; by default the model's."""
    momentum: Probability = 0.0
    """SGD's momentum."""
    muon_momentum: Probability = 0.95
    """Muon's momentum."""
    betas: Annotated[list[Probability], Field(min_length=2, max_length=2)] = [0.9, 0.98]
    """AdamW's decays of its two moments."""
    epsilon: PositiveFloat = 1e-8
    """Added to AdamW's divisor."""
    weight_decay: NonNegativeFloat = 0.0
    """For the model's matrices and kernels; biases, norms and the criterion get none."""
    max_grad_norm: PositiveFloat | None = None
    """Clip the joint gradient of model and criterion to this norm."""
    schedule: Literal["step", "linear", "cosine", "plateau"] = "step"
    """`step` and `plateau` cut the rate; `linear` and `cosine` lower it over the whole budget."""
    warmup_steps: NonNegativeInt = 0
    """Updates over which the rate first rises, under any schedule."""
    step_size: PositiveInt | None = None
    """Epochs between the cuts of `step`. Without it, the rate is constant."""
    plateau_patience: PositiveInt = 3
    """`plateau` cuts after this many validations without a new best."""
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.5
    """What a cut multiplies the rate by."""
    min_rate_ratio: Share = 0.0
    """The share of the highest rate at which a schedule ends, or below which it does not cut."""
    ema_decay: Probability | None = None
    """Validate and write a moving average of the weights with this decay, such as 0.999."""
    freeze: Words = []
    """Patterns of parameters that are not trained, such as `model.tds.0.*`."""
    rate_ratios: dict[str, NonNegativeFloat] = {}
    """Factors on the rate by pattern, such as {"model.linear.*": 10}. The first match counts."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """Of the model's products. `fp16` scales the loss; `auto` looks at the hardware."""
    tf32: bool = True
    """Let a GPU's float32 products and convolutions round their inputs to TF32."""
    keyed_dropout: bool = True
    """Dropout follows the utterance. If false, on a CPU without `compile` it follows the rank."""
    compile: bool = False
    """Run the model through `torch.compile`."""
    cuda_graphs: bool = False
    """On a GPU, record the step once for each shape of batch, and replay it."""
    max_skipped_in_a_row: PositiveInt = 20
    """Stop after this many updates in a row with a non-finite loss or gradient."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch_size is None and self.batch_seconds is None:
            raise ValueError("set optim.batch_size or optim.batch_seconds")
        if self.epochs is None and self.max_steps is None:
            raise ValueError("set optim.epochs or optim.max_steps")
        return self
