"""The criteria that a config can name. An entry has the keys of `criterion`, and builds it."""

from typing import ClassVar, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from asr.config import Config
from asr.config.load import validate_entry
from asr.config.section import Condition, Entry, Plugin, Probability, Share
from asr.criteria import ASG, CTC, Criterion, Transducer
from asr.support.errors import InputError
from asr.support.imports import make_plugin
from asr.text import Preprocessor


class CriterionEntry(Entry):
    grapheme_targets: ClassVar[bool] = False  # If True, targets index graphemes, not tokens.
    packs_ahead: ClassVar[bool] = True  # If True, a loader worker may pack its targets.
    has_transitions: ClassVar[bool] = False  # If True, a report can draw its `transitions`.
    takes_published_head: ClassVar[bool] = False  # If True, its classes are tokens, then a blank.

    def build(self, tokenizer: Preprocessor) -> Criterion:
        raise NotImplementedError

    def is_replayable(self) -> bool:
        """Return True if the criterion reads nothing on the host, so a CUDA graph can hold it."""
        return self.packs_ahead

    def transition_names(self, tokens: list[str]) -> list[str]:
        """Name each class of the transitions."""
        return tokens


class CTCConfig(CriterionEntry):
    free_keys = ("use_pt",)
    takes_published_head = True
    use_pt: bool = False
    """Take the loss from PyTorch's own kernel."""

    def build(self, tokenizer: Preprocessor) -> Criterion:
        criterion = CTC(blank=tokenizer.num_tokens, **self.settings())
        criterion.num_outputs = tokenizer.num_tokens + 1
        return criterion

    def is_replayable(self) -> bool:
        return not self.use_pt


class ASGConfig(CriterionEntry):
    has_transitions = True
    num_replabels: NonNegativeInt = 1
    """The number of repeat labels, which stand for one, two, ... more of the token before."""
    use_garbage: bool = True
    """Put a garbage label before, between and after the target's labels."""
    self_loop: float = 0.0
    """The initial score of staying in a class, like wav2letter's `transdiag`."""

    def build(self, tokenizer: Preprocessor) -> Criterion:
        return ASG(tokenizer.num_tokens, **self.settings())

    def transition_names(self, tokens: list[str]) -> list[str]:
        names = [*(f"×{count + 2}" for count in range(self.num_replabels)), *tokens]
        return [*names, "∅"] if self.use_garbage else names


class TransducerConfig(CriterionEntry):
    grapheme_targets = True
    blank: Literal["none", "optional", "forced"] = "none"
    """Whether a blank may (`optional`) or must (`forced`) stand around the pieces."""
    allow_repeats: bool = True
    """If false, a blank must separate equal pieces. That needs `blank` to be `optional`."""
    ngram: Literal[0, 1, 2] = 0
    """The order of the learned scores over frame labels: 0, 1 or 2."""

    def build(self, tokenizer: Preprocessor) -> Criterion:
        return Transducer(tokenizer.tokens, tokenizer.graphemes_to_index, **self.settings())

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


class RNNTConfig(CriterionEntry):
    """The keys of a transducer with a predictor and a joiner, which its task builds."""

    free_keys: ClassVar[tuple[str, ...]] = ("dropout", "max_symbols", "blank_penalty", "sigma")
    width: PositiveInt = 320
    """The width of the predictor and of the joiner."""
    predictor: Literal["lstm", "stateless"] = "lstm"
    """An `lstm` sees all labels so far, and a `stateless` predictor only the last few."""
    num_layers: PositiveInt = 1
    """The number of layers in an LSTM predictor."""
    context: PositiveInt = 2
    """The number of labels that a stateless predictor sees."""
    dropout: Probability = 0.1
    """The dropout rate on the predictor's embeddings and before its projection."""
    ctc_weight: Probability = 0.0
    """The share of the loss that goes to a CTC head beside the joiner. That head can align."""
    max_symbols: PositiveInt = 10
    """The most labels that a decoder writes at one frame."""
    blank_penalty: float = 0.0
    """What decoders and exports take off the blank's logit. Raise it if words are left out."""

    def conditions(self) -> list[Condition]:
        return [
            Condition("num_layers", self.predictor == "lstm", "the predictor lstm"),
            Condition("context", self.predictor == "stateless", "the predictor stateless"),
        ]

    @property
    def num_durations(self) -> int:
        return 0

    @property
    def step_cost(self) -> float:
        return 0.0


class TDTConfig(RNNTConfig):
    longest_duration: PositiveInt = 4
    """The most frames that a token or a blank may last."""
    sigma: NonNegativeFloat = 0.0
    """A cost on each step of a path in training, such as 0.02, which favours long durations."""

    @property
    def num_durations(self) -> int:
        return self.longest_duration + 1

    @property
    def step_cost(self) -> float:
        return self.sigma


class Seq2SeqConfig(CriterionEntry):
    """The keys of Whisper's own decoder, which its task builds."""

    free_keys = "short_share", "borrowed_language"
    short_share: Share = 0.2
    """The share of training windows that hold one utterance. Others are filled with several."""
    borrowed_language: str | None = None
    """The language whose token stands in for any that Whisper lacks, such as `es` for Kichwa."""


class PluginCriterion(Plugin, CriterionEntry):
    """A user's criterion. It gets plain lists, and may keep state that a loader worker lacks."""

    packs_ahead = False
    takes_published_head = True
    free_keys = CTCConfig.free_keys

    def build(self, tokenizer: Preprocessor) -> Criterion:
        name, num_tokens = self.reference, tokenizer.num_tokens
        criterion = make_plugin(name, "criterion_type", Criterion, num_tokens, **self.options)
        if not hasattr(criterion, "num_outputs"):
            raise InputError(f"criterion_type: {name} must set num_outputs, the number of classes.")
        return criterion


CRITERIA: dict[str, type[CriterionEntry]] = {
    "ctc": CTCConfig,
    "asg": ASGConfig,
    "transducer": TransducerConfig,
    "rnnt": RNNTConfig,
    "tdt": TDTConfig,
    "seq2seq": Seq2SeqConfig,
}


def criterion_entry(config: Config, source: str = "The config") -> CriterionEntry:
    if ":" in config.criterion_type:
        return PluginCriterion(reference=config.criterion_type, options=config.criterion)
    return validate_entry(CRITERIA, "criterion", config.criterion_type, config.criterion, source)
