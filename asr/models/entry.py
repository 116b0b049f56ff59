"""The base class of the registry's entries, which hold the keys of `model` and a builder."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, PositiveInt

from asr.config import DataConfig
from asr.config.section import Entry
from asr.models.base import Model, RawAudio
from asr.models.transducer import TransducerHead
from asr.support.errors import InputError
from asr.text.published import PublishedPieces


class ModelEntry(Entry):
    """A model's config keys. Its methods say what the trainer must know before building it."""

    builder: ClassVar[Callable[..., Model]]  # Takes the numbers of features and classes, then keys.
    free_keys: ClassVar[tuple[str, ...]] = ("dropout",)

    def build(self, num_features: int, num_classes: int, download: bool = False) -> Model:
        """Build the model. Without `download`, pretrained weights stay random until loaded."""
        return type(self).builder(num_features, num_classes, **self.settings())

    def resolved(self, data: DataConfig, saved_keys: dict[str, Any]) -> Self:
        """Fill in the keys that are decided when a run starts, from `saved_keys` if it resumes."""
        return self

    def raw_audio(self) -> RawAudio | None:
        """Describe the audio that the model takes. Return None if it takes log-mel features."""
        return None

    def streams(self) -> bool:
        """Return True if the model must get features that depend on no later audio."""
        return self.settings().get("streaming") is True

    def is_replayable(self, model: Model) -> bool:
        """Return True if a CUDA graph can hold the passes of the model that this entry built."""
        return model.replayable

    def has_published_head(self) -> bool:
        return False

    def published_tokens(self) -> list[str] | PublishedPieces | None:
        """Return the tokens of the model's own head, which the run's tokens must start with."""
        return None

    def published_criterion(self) -> tuple[str, dict[str, Any]]:
        """Return the `criterion_type` of the model's own head, and the keys that it decides."""
        return "ctc", {}

    def for_transformers(self, model: Model, transducer: TransducerHead | None = None) -> Any:
        """Convert the model that this entry built, and any transducer, to a transformers model."""
        raise InputError(
            "transformers holds Parakeet, Granite or Whisper under its published head, or a "
            "wav2vec 2.0, XLS-R, MMS, HuBERT or WavLM encoder whose one layer a linear or "
            "published CTC head reads, and this run's model is another. Use --format onnx or "
            "sherpa."
        )

    def schedule_of(self, parameter: str) -> tuple[float, float]:
        """Return the factor on a parameter's rate, and the updates for which it stays frozen."""
        return 1.0, 0.0


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError(f"it must be odd to keep a block's shape, such as {size + 1}")
    return size


Odd = Annotated[PositiveInt, AfterValidator(_odd)]
