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
from asr.config.section import (
    AbsolutePath,
    Condition,
    Names,
    Probability,
    Reference,
    Section,
    Share,
    Words,
    explained,
)
from asr.support.errors import suggest

SCORES = ("cer", "wer", "loss")
_TYPE_ALONE = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)


class OptimConfig(Section):
    batch_size: PositiveInt | None = None
    """The utterances in a batch, over all ranks."""
    batch_seconds: PositiveFloat | None = None
    """The seconds of padded audio in a batch, over all ranks. `batch_size` also applies if set."""
    accumulate: PositiveInt = 1
    """The number of batches whose gradients make one update."""
    max_seconds_per_rank: Annotated[
        PositiveFloat | Literal["auto"] | None, explained('a positive number of seconds or "auto"')
    ] = None
    """The most padded audio in one pass; larger shares are split. `auto` finds what fits."""
    epochs: PositiveInt | None = None
    """The number of passes over the training set."""
    max_steps: PositiveInt | None = None
    """The number of updates to train for. With `epochs`, the run ends at the first limit."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """`sgd`, `adamw`, or `muon` for the blocks' matrices with AdamW for the rest."""
    learning_rate: NonNegativeFloat
    """The model's peak learning rate."""
    crit_learning_rate: NonNegativeFloat | None = None
    """The criterion's peak learning rate. By default it is `learning_rate`."""
    momentum: Probability = 0.0
    """SGD's momentum."""
    muon_momentum: Probability = 0.95
    """Muon's momentum."""
    betas: Annotated[list[Probability], Field(min_length=2, max_length=2)] = [0.9, 0.98]
    """The decay rates of AdamW's two moment estimates."""
    epsilon: PositiveFloat = 1e-8
    """The constant that AdamW adds to its divisor."""
    weight_decay: NonNegativeFloat = 0.0
    """The decay of the model's matrices and kernels. Biases, norms and the criterion get none."""
    max_grad_norm: PositiveFloat | None = None
    """Clip the joint gradient of model and criterion to this norm."""
    schedule: Literal["step", "linear", "cosine", "plateau"] = "step"
    """`step` and `plateau` cut the learning rate; `linear` and `cosine` lower it over the run."""
    warmup_steps: NonNegativeInt = 0
    """The number of updates over which the learning rate first rises, under any schedule."""
    max_warmup_share: Share | None = None
    """In a short run, end the warm-up after this share of the updates at the latest."""
    step_size: PositiveInt | None = None
    """The epochs between cuts under the `step` schedule. Without it, the rate is constant."""
    plateau_patience: PositiveInt = 3
    """The `plateau` schedule cuts the rate after this many validations without a new best."""
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The factor by which `step` and `plateau` multiply the learning rate at each cut."""
    min_rate_ratio: Share = 0.0
    """The share of the peak rate at which a schedule ends, or below which it does not cut."""
    ema_decay: Probability | None = None
    """Validate and write a moving average of the weights with this decay, such as 0.999."""
    freeze: Words = []
    """Patterns of parameters that are not trained, such as `model.tds.0.*`."""
    rate_ratios: dict[str, NonNegativeFloat] = {}
    """Learning rate factors by pattern, such as {"model.linear.*": 10}. The first match counts."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """The precision of the model's products. `fp16` scales the loss; `auto` suits the hardware."""
    tf32: bool = True
    """Let a GPU's float32 products and convolutions round their inputs to TF32."""
    compile: bool = False
    """Run the model through `torch.compile`."""
    cuda_graphs: bool = False
    """On a GPU, record the step once for each shape of batch, and replay it."""
    max_skipped_in_a_row: PositiveInt = 20
    """Stop after this many updates in a row with a non-finite loss or gradient."""

    def conditions(self) -> list[Condition]:
        is_step, is_plateau = self.schedule == "step", self.schedule == "plateau"
        has_cuts = is_plateau or (is_step and self.step_size)
        return [
            Condition("momentum", self.optimizer == "sgd", "the optimizer sgd"),
            Condition("muon_momentum", self.optimizer == "muon", "the optimizer muon"),
            Condition("betas epsilon", self.optimizer != "sgd", "the optimizer adamw or muon"),
            Condition("step_size", is_step, "the schedule step"),
            Condition("plateau_patience", is_plateau, "the schedule plateau"),
            Condition("gamma", has_cuts, "the schedule plateau, or step with a step_size"),
            Condition("min_rate_ratio", has_cuts or not is_step, "a schedule that lowers the rate"),
        ]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch_size is None and self.batch_seconds is None:
            raise ValueError("set optim.batch_size or optim.batch_seconds")
        if self.epochs is None and self.max_steps is None:
            raise ValueError("set optim.epochs or optim.max_steps")
        return self


class EvaluationConfig(Section):
    every_epochs: PositiveInt | None = 1
    """Validate after this many epochs. A run also validates at its end."""
    every_steps: PositiveInt | None = None
    """Validate after this many updates."""
    batch_size: PositiveInt | None = None
    """The utterances in a scoring batch, over all ranks. By default, `optim`'s limits apply."""
    max_batches: PositiveInt | None = None
    """Validate on this many batches, the same each time. Tests and `asr.evaluate` read all."""
    validation_sets: Names = ["validation"]
    """The splits to validate on. The first one decides which checkpoint is best."""
    test_sets: Words = []
    """The splits on which the best checkpoint is scored when training ends."""
    metrics: dict[str, Reference] = {}
    """Your own metrics by name, such as {"ser": "metrics.py:SentenceErrorRate"}."""
    monitor: str = "cer"
    """The score that decides the best checkpoint: `cer`, `wer`, `loss` or one of `metrics`."""
    direction: Literal["min", "max"] = "min"
    """`min` if a lower `monitor` is better, or `max` if a higher one is."""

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
    """Never stop early before this many epochs are complete."""

    def conditions(self) -> list[Condition]:
        return [Condition("min_epochs", self.patience, "a patience")]


class DecodeConfig(Section):
    beam_size: PositiveInt = 32
    """The number of hypotheses that the beam search keeps. For Whisper, 5 by default."""
    beam_threshold: PositiveFloat = 25.0
    """Drop hypotheses whose log score is this far below the best."""
    token_threshold: PositiveFloat | None = None
    """Try no token this far below its frame's best. By default it follows `beam_threshold`."""
    blank_threshold: PositiveFloat | None = None
    """Skip a frame whose blank leads by this much. By default a quarter of `beam_threshold`."""
    lexicon: bool = False
    """Allow only known words: the language model's, else `data.lexicon`'s, else training's."""
    lm: AbsolutePath | None = None
    """A language model of words, characters or pieces, as ARPA text or a KenLM binary."""
    lm_order: Annotated[int, Field(ge=1, le=6)] | None = None
    """Without `lm`, estimate an n-gram of this order from the training text."""
    lm_weight: NonNegativeFloat = 0.15
    """The weight of the language model's natural log probability. A weak recogniser needs more."""
    word_score: float = 0.0
    """The score added for each word, or for each unit of a character or piece language model."""
    unknown_score: float = 0.0
    """The score added to the language model's log probability of a word that it lacks."""
    spelling_weight: NonNegativeFloat = 1.0
    """The weight of an unknown word's spelling. At 0, each unknown word costs what `<unk>` does."""
    hotword_score: NonNegativeFloat = 1.5
    """The score added for each letter of a hotword."""
    nbest: PositiveInt = 1
    """How many transcripts of each utterance to report."""


class CheckpointConfig(Section):
    every_epochs: PositiveInt | None = 1
    """Save after this many epochs. A run also saves at its start, its end and each new best."""
    every_steps: PositiveInt | None = None
    """Save after this many updates."""
    every_minutes: PositiveFloat | None = 30.0
    """Save when the last checkpoint is this many minutes old."""
    keep: PositiveInt = 3
    """The number of checkpoints to keep. Each of them holds the best weights so far."""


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
    """Print an epoch's summary once in this many epochs. `metrics.jsonl` gets every epoch."""
    timing_table: bool | None = None
    """Print each rank's phases and FLOPs always or never. By default, on a new bottleneck."""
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
    """The arguments of the callback's constructor."""


class Config(Section):
    version: Literal[2] = 2
    """The version of this format, which a run writes into its own config. Leave it out."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the initial weights, the batches, augmentation and dropout."""
    data: DataConfig
    model_type: Reference
    """`tds`, `tds2d`, `rnn`, `conformer`, `pretrained`, or your own as `file.py:Name`."""
    model: dict[str, Any] = {}
    """The settings of the model that `model_type` names."""
    criterion_type: Reference = "ctc"
    """`ctc`, `asg`, `transducer`, `rnnt`, `tdt`, `seq2seq`, or your own as `file.py:Name`."""
    criterion: dict[str, Any] = {}
    """The settings of the criterion that `criterion_type` names."""
    optim: OptimConfig
    evaluation: EvaluationConfig = EvaluationConfig()
    early_stopping: EarlyStoppingConfig = EarlyStoppingConfig()
    decode: DecodeConfig = DecodeConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    distributed: DistributedConfig = DistributedConfig()
    log: LogConfig = LogConfig()
    debug: DebugConfig = DebugConfig()
    callbacks: list[Annotated[CallbackConfig, _TYPE_ALONE]] = []
    """Your own callbacks. One without options may be given by its `type` alone."""

    @model_validator(mode="after")
    def _check_limited_splits(self) -> Self:
        scored = [*self.evaluation.validation_sets, *self.evaluation.test_sets]
        known = ["train", "validation", "test", *self.data.splits, *scored]
        for key in ("num_samples", "minutes"):
            limits = getattr(self.data, key)
            for split in limits.keys() - known if isinstance(limits, dict) else ():
                hint = suggest(split, set(known)).rstrip(".")
                raise ValueError(f"data.{key} names {split}, which is no split. {hint}")
        return self

    def without_feature_cache(self) -> Self:
        """Turn the feature cache off, for a command that reads the data only once."""
        data = self.data.model_copy(update={"cache_features": False})
        return self.model_copy(update={"data": data})
