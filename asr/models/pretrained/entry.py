"""The keys of `model` for a pretrained encoder."""

import dataclasses
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from asr.config import DataConfig
from asr.config.section import Condition, Probability
from asr.models.base import Model, RawAudio
from asr.models.entry import ModelEntry, Odd
from asr.models.pretrained.adapters import is_bottleneck
from asr.models.pretrained.encoder_decoder import EncoderDecoder
from asr.models.pretrained.hub import Architecture
from asr.models.pretrained.model import Pretrained
from asr.models.pretrained.publishing import for_ctc, with_decoder, with_published_head
from asr.models.transducer import TransducerHead
from asr.support.errors import InputError
from asr.text.byte_pieces import TIMESTAMP_SECONDS
from asr.text.published import PublishedPieces

_NOT_MODULE_KEYS = {"name", "language", "frozen", "unfreeze_after", "rate_ratio", "architecture"}


class PretrainedConfig(ModelEntry):
    free_keys = ("dropout", "name", "frozen", "unfreeze_after", "rate_ratio")
    name: Annotated[str, Field(min_length=1)]
    """The Hugging Face name or the folder of a model of [a known family](pretrained.md)."""
    language: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    """The language whose adapters an MMS model takes, such as `quy`."""
    layer: NonNegativeInt | Literal["last", "weighted"] = "last"
    """The head's input: `last`, a layer's number (0 is the first one's input) or `weighted`."""
    head: Literal["linear", "blstm", "conformer", "published"] = "linear"
    """The head: a new `linear`, `blstm` or `conformer`, or the model's own `published` one."""
    hidden_size: PositiveInt = 256
    """The BLSTM head's hidden units in each direction, or the conformer head's width."""
    num_layers: PositiveInt = 2
    """The number of layers in a BLSTM head, or of blocks in a conformer head."""
    num_heads: PositiveInt = 4
    """The number of attention heads in a conformer head."""
    expansion: PositiveInt = 4
    """The width of a conformer head's feed-forward layers, as a multiple of `hidden_size`."""
    kernel_size: Odd = 15
    """The size of a conformer head's depthwise convolution, in frames."""
    subsampling: PositiveInt = 1
    """The number of encoder frames that make one frame of a conformer head."""
    dropout: Probability = 0.1
    """The dropout rate in the head, and in the encoder if that is trained."""
    frozen: bool = True
    """Do not train the encoder's own weights."""
    unfreeze_after: PositiveInt | None = None
    """Keep the encoder frozen for this many updates, and then train it."""
    top_blocks: PositiveInt | None = None
    """Let only this many of the encoder's last blocks, or their adapters, learn."""
    lora_rank: PositiveInt | None = None
    """Train low-rank adapters of this rank in the encoder's blocks, and in Whisper's decoder."""
    adapters: bool = False
    """Train MMS's own bottleneck adapters, or new ones in an encoder such as XLS-R."""
    rate_ratio: NonNegativeFloat = 1.0
    """The learning rate of the encoder and its adapters, as a multiple of the head's."""
    architecture: str | None = None
    """The encoder's description. A run fills it in, so that its folder needs no download."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.head == "published" and self.layer != "last":
            raise ValueError("the published head reads the last layer, so remove model.layer")
        if self.top_blocks and self.layer == "weighted":
            raise ValueError("top_blocks hands on one layer's output, so layer cannot be weighted")
        if self.head == "conformer" and self.hidden_size % (2 * self.num_heads):
            raise ValueError(
                f"hidden_size must be a multiple of {2 * self.num_heads}, twice num_heads"
            )
        return self

    def conditions(self) -> list[Condition]:
        is_conformer, learns = self.head == "conformer", self._encoder_learns()
        has_layers = is_conformer or self.head == "blstm"
        return [
            Condition("hidden_size num_layers", has_layers, "the head blstm or conformer"),
            Condition("num_heads expansion kernel_size", is_conformer, "the head conformer"),
            Condition("subsampling", is_conformer, "the head conformer"),
            Condition("rate_ratio top_blocks", learns, "an encoder or adapters that learn"),
        ]

    def build(self, num_features: int, num_classes: int, download: bool = False) -> Model:
        architecture, weights_from = self._architecture(), self.name if download else None
        if architecture.generation:
            tuning = self.dropout, self.lora_rank, self.top_blocks
            return EncoderDecoder(architecture, weights_from, *tuning)
        keys = self.model_dump(exclude=_NOT_MODULE_KEYS)
        return Pretrained(architecture, weights_from, num_classes, **keys)

    def resolved(self, data: DataConfig, saved_keys: dict[str, Any]) -> Self:
        known = self.architecture or saved_keys.get("architecture")
        stored, with_head = known and Architecture.from_json(known), self.head == "published"
        # A config that was copied from a run may now name another head or language.
        lacks_head = with_head and stored and not stored.has_head
        if not stored or stored.language != self.language or lacks_head:
            known = Architecture.fetch(self.name, self.language, with_head).to_json()
        entry = self.model_copy(update={"architecture": known})
        if (rate := entry._architecture().sample_rate) != data.sample_rate:
            raise InputError(f"{self.name} takes audio at {rate} Hz. Set data.sample_rate to that.")
        if entry._architecture().generation:
            self._check_whisper(data)
        is_cacheable = self.top_blocks or not (self._encoder_learns() or self.layer == "weighted")
        if data.cache_features and not is_cacheable:
            raise InputError(
                "data.cache_features keeps one layer of an encoder that stays frozen. Set "
                "model.top_blocks, or turn the cache off to train the whole encoder or adapters in "
                "it, or to learn a weighted sum of its layers."
            )
        for key in ("pause_probability", "join_probability"):
            if data.cache_features and getattr(data.augment, key):
                raise InputError(
                    f"data.augment.{key} changes the audio, and a cache of the encoder's states "
                    "has none. Remove it, or set data.cache_features to false."
                )
        return entry

    def raw_audio(self) -> RawAudio:
        architecture = self._architecture()
        config = architecture.encoder_config()
        steps = architecture.encoder.steps_of(config)
        audio = RawAudio(
            architecture.sample_rate, architecture.normalise, steps, config.hidden_size
        )
        if not architecture.generation:
            return audio
        return audio._replace(window_seconds=config.max_source_positions * TIMESTAMP_SECONDS)

    def most_tokens(self) -> int:
        """Return the length of the longest sequence that Whisper's decoder takes."""
        return self._architecture().config().max_target_positions

    def has_published_head(self) -> bool:
        return self.head == "published"

    def published_tokens(self) -> list[str] | PublishedPieces | None:
        if self.head != "published":
            return None
        architecture = self._architecture()
        return architecture.tokens or architecture.pieces(self.name)

    def published_criterion(self) -> tuple[str, dict[str, Any]]:
        return self._architecture().criterion_type(), self._architecture().transducer_keys()

    def for_transformers(self, model: Model, transducer: TransducerHead | None = None) -> Any:
        architecture = self._architecture()
        if isinstance(model, EncoderDecoder):
            return with_decoder(model, architecture)
        assert isinstance(model, Pretrained)
        if architecture.has_pieces and self.head == "published":
            return with_published_head(model, transducer, architecture)
        is_linear = self.head in ("linear", "published") and self.layer != "weighted"
        if transducer or not (is_linear and architecture.encoder.takes_raw_samples):
            return super().for_transformers(model)
        return for_ctc(model, architecture)

    def schedule_of(self, parameter: str) -> tuple[float, float]:
        if parameter.startswith("decoder.") and self.lora_rank and ".lora_" not in parameter:
            return 1.0, self._frozen_for()
        if not parameter.startswith("encoder."):
            return super().schedule_of(parameter)
        is_adapter = ".lora_" in parameter or (self.adapters and is_bottleneck(parameter))
        return self.rate_ratio, 0 if is_adapter else self._frozen_for()

    def _check_whisper(self, data: DataConfig) -> None:
        refused = {
            "data.cache_features": (data.cache_features, "its windows change with each epoch"),
            "data.augment.join_probability": (
                data.augment.join_probability,
                "criterion.short_share decides how it joins utterances",
            ),
            "data.augment.pause_probability": (
                data.augment.pause_probability,
                "its windows have pauses of their own",
            ),
            "model.adapters": (self.adapters, "its adapters are those of model.lora_rank"),
        }
        for key, (is_set, reason) in refused.items():
            if is_set:
                raise InputError(
                    f"{key} does not work with Whisper's decoder: {reason}. Remove it."
                )

    def _encoder_learns(self) -> bool:
        return bool(self._frozen_for() < math.inf or self.lora_rank or self.adapters)

    def _frozen_for(self) -> float:
        return self.unfreeze_after or (math.inf if self.frozen else 0)

    def _architecture(self) -> Architecture:
        stored = Architecture.from_json(self.architecture or "")
        return stored if self.head == "published" else dataclasses.replace(stored, generation=None)


def fine_tuning_config(name: str, data_path: str, language: str | None) -> dict[str, Any]:
    """Return the config of a converted model, which fine-tunes it gently once it has a corpus."""
    architecture = Architecture.fetch(name)
    has_adapters = bool(architecture.settings.get("adapter_attn_dim"))
    config: dict[str, Any] = {
        "criterion_type": architecture.criterion_type(),
        "data": {
            "text": {"language": None if has_adapters else language},
            "dataset": "auto",
            "data_path": data_path,
            "augment": {
                "frequency_width": 64,
                "time_masks": 4,
                "time_width": 10,
                "time_share": 0.02,
            },
        },
        "model_type": "pretrained",
        "model": {
            "name": name,
            "language": language if has_adapters else None,
            "head": "published",
            "frozen": False,
            "rate_ratio": 0.1,
            "dropout": 0.0,  # With any, a CPU's attention leaves its fused kernel.
        },
        "optim": {
            "batch_seconds": 60,
            "epochs": 1,
            "optimizer": "adamw",
            "learning_rate": 1e-4,
            "schedule": "linear",
            "warmup_steps": 50,
            "max_warmup_share": 0.15,
            "max_grad_norm": 1,
            "precision": "auto",
        },
    }
    if architecture.criterion_type() == "seq2seq":
        del config["data"]["augment"]
        config["model"]["rate_ratio"] = 1.0
        # Wider models need lower rates: 1e-4 for base, and 1.6e-5 for large.
        rate = 1e-4 * min(512 / architecture.config().d_model, 1) ** 2
        config["optim"] |= {"learning_rate": float(f"{rate:.2g}"), "warmup_steps": 15}
        config["evaluation"] = {"batch_size": 16}
    return config
