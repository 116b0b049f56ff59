"""The whole config. Each setting's docstring is its entry in docs/config.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from asr.config.data import DataConfig
from asr.config.optim import OptimConfig
from asr.config.section import AbsolutePath, Names, Reference, Section, Words
from asr.support.errors import suggest

SCORES = ("cer", "wer", "loss")


class EvaluationConfig(Section):
    every_epochs: PositiveInt | None = 1
    """Validate after this many epochs. A run also validates at its end."""
    every_steps: PositiveInt | None = None
    """Validate after this many updates."""
    batch_size: PositiveInt | None = None
    """Utterances a batch, over all ranks. By default the limits of `optim` hold."""
    max_batches: PositiveInt | None = None
    """Validate on this many batches, the same each time. Tests and `asr.evaluate` read all."""
    validation_sets: Names = ["validation"]
    """The splits to validate on. The first one decides which checkpoint is best."""
    test_sets: Words = []
    """The splits on which the best checkpoint is scored when training ends."""
    metrics: dict[str, Reference] = {}
    """Your own metrics by name, such as {"ser": "metrics.py:SentenceErrorRate"}."""
    monitor: str = "cer"
    """What decides the best checkpoint: `cer`, `wer`, `loss` or one of `metrics`."""
    direction: Literal["min", "max"] = "min"
    """Whether a lower or a higher `monitor` is better."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        known = [*SCORES, *self.metrics]
        if taken := [name for name in self.metrics if name in SCORES]:
            raise ValueError(f"metrics.{taken[0]} has the name of a built-in score; rename it")
        if self.monitor not in known:
            hint = suggest(self.monitor, known).rstrip(".")
            raise ValueError(f"monitor {self.monitor} is no score and not in metrics. {hint}")
        if self.monitor in SCORES and self.direction == "max":
            raise ValueError(f"a lower {self.monitor} is better, so direction must be min")
        return self


class EarlyStoppingConfig(Section):
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a new best."""
    min_epochs: NonNegativeInt = 0
    """Never stop before this many epochs are complete."""


class DecodeConfig(Section):
    beam_size: PositiveInt = 32
    """Hypotheses kept at each frame."""
    beam_threshold: PositiveFloat = 25.0
    """Drop hypotheses whose log score is this far below the best."""
    token_threshold: PositiveFloat | None = None
    """Try no token this far below its frame's best. By default it follows `beam_threshold`."""
    blank_threshold: PositiveFloat | None = None
    """Skip a frame whose blank leads by this much. By default a quarter of `beam_threshold`."""
    lexicon: bool = False
    """Allow only the words of the language model, else of `data.lexicon`, else of training."""
    lm: AbsolutePath | None = None
    """A language model of words, characters or pieces, as ARPA text or a KenLM binary."""
    lm_order: Annotated[int, Field(ge=1, le=6)] | None = None
    """Without `lm`, estimate an n-gram of this order from the training text."""
    lm_weight: NonNegativeFloat = 0.15
    """The factor on the language model's natural log probability. A weak recogniser wants more."""
    word_score: float = 0.0
    """Added for each word, or for each unit of a model of characters or pieces."""
    unknown_score: float = 0.0
    """Added to the language model's log probability of a word that it lacks."""
    spelling_weight: NonNegativeFloat = 1.0
    """How much such a word costs by its spelling. At 0, each costs what `<unk>` does."""
    hotword_score: NonNegativeFloat = 1.5
    """Added for each letter of a hotword."""
    nbest: PositiveInt = 1
    """How many transcripts of each utterance to report."""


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
    gradient_precision: Literal["fp32", "bf16"] = "fp32"
    """The type in which ranks exchange gradients. `bf16` halves the traffic between machines."""


class LogConfig(Section):
    every_steps: PositiveInt | None = 200
    """Log the training loss and error rates after this many updates."""
    every_epochs: PositiveInt = 1
    """Print an epoch's lines after this many. `metrics.jsonl` gets every epoch."""
    timing_table: bool | None = None
    """Print each rank's phases in every epoch, or in none. By default, for a new bottleneck."""
    tensorboard: bool = False
    """Write TensorBoard's files into the run folder."""
    wandb: str | None = None
    """The Weights & Biases project to log to."""


class DebugConfig(Section):
    overfit: PositiveInt | None = None
    """Train and validate on this many training batches, without augmentation."""
    detect_anomaly: bool = False
    """Stop at the first NaN in a backward pass, and show the operation that made it."""
    deterministic: bool = False
    """Allow only PyTorch's deterministic algorithms."""


class CallbackConfig(Section):
    type: Reference
    """A subclass of `asr.Callback`, as `module:Name` or `file.py:Name`."""
    options: dict[str, Any] = {}
    """Its constructor's arguments."""


def _named(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the batches, augmentation and dropout."""
    data: DataConfig
    model_type: Reference
    """`tds`, `tds2d`, `rnn`, `conformer`, `pretrained`, or your own as `file.py:Name`."""
    model: dict[str, Any] = {}
    """The keys of that model."""
    criterion_type: Reference = "ctc"
    """`ctc`, `asg`, `transducer`, or your own as `file.py:Name`."""
    criterion: dict[str, Any] = {}
    """The keys of that criterion."""
    optim: OptimConfig
    evaluation: EvaluationConfig = EvaluationConfig()
    early_stopping: EarlyStoppingConfig = EarlyStoppingConfig()
    decode: DecodeConfig = DecodeConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    distributed: DistributedConfig = DistributedConfig()
    log: LogConfig = LogConfig()
    debug: DebugConfig = DebugConfig()
    callbacks: list[Annotated[CallbackConfig, BeforeValidator(_named)]] = []
    """Your own callbacks. One without options may be given by its `type` alone."""

    def without_feature_cache(self) -> Self:
        """For a command that reads the data once, and so gains nothing from the cache."""
        data = self.data.model_copy(update={"cache_features": False})
        return self.model_copy(update={"data": data})
