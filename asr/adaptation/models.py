"""The published models that are tried by default, and what running or fetching one costs."""

import contextlib
import importlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asr.adaptation.corpus import Size
from asr.models.pretrained.hub import Architecture
from asr.support.errors import InputError

WHISPER = "openai/whisper-small"  # It also detects the language, and carries a new head.
_EUROPEAN = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
# Each with its languages, or None if it may be tried on any. The cheap and strong ones come first.
_LANGUAGES = {
    "ibm-granite/granite-speech-5.0-470m-turboctc": "de en es fr it ja pt",
    "nvidia/parakeet-tdt-0.6b-v3": _EUROPEAN,
    "nvidia/parakeet-ctc-0.6b": "en",
    WHISPER: None,
    "openai/whisper-large-v3-turbo": None,
}
_WEIGHTS = "model.safetensors"
# What a head adds to its encoder's work, by its criterion. These are rough, and only guide a plan.
_HEAD_SHARES = {"ctc": 0.05, "rnnt": 0.15, "tdt": 0.15, "seq2seq": 0.4}
_WINDOW_FILL = 0.72  # The share of Whisper's training windows that is speech.


def suiting(languages: Sequence[str]) -> list[str]:
    """List the models that could know all of these languages."""
    return [
        name
        for name, known in _LANGUAGES.items()
        if known is None or set(languages) <= set(known.split())
    ]


class Model(NamedTuple):
    """A published model, as far as its config describes it."""

    name: str
    architecture: Architecture
    has_head: bool

    @classmethod
    def fetch(cls, name: str) -> "Model":
        architecture = Architecture.fetch(name)
        kinds = architecture.settings.get("architectures") or []
        is_whole = any(kind.endswith(("ForCTC", "ForConditionalGeneration")) for kind in kinds)
        return cls(name, architecture, architecture.has_pieces or is_whole)

    @property
    def is_whisper(self) -> bool:
        return self.architecture.family == "whisper"

    @property
    def frames_a_second(self) -> float:
        architecture = self.architecture
        steps = architecture.encoder.steps_of(architecture.encoder_config())
        return architecture.sample_rate / math.prod(stride for _, stride in steps)

    @property
    def width(self) -> int:
        return self.architecture.encoder_config().hidden_size

    @property
    def encoder_weights(self) -> int:
        """A transformer's block has about 12 square matrices, and a conformer's twice as many."""
        is_conformer = not (self.is_whisper or self.architecture.encoder.takes_raw_samples)
        return 12 * (1 + is_conformer) * self.architecture.depth() * self.width**2

    @property
    def window_seconds(self) -> float:
        """The length to which the model pads each input, or 0."""
        frames = self.architecture.config().max_source_positions if self.is_whisper else 0
        return frames / self.frames_a_second

    @property
    def head_share(self) -> float:
        return _HEAD_SHARES[self.architecture.criterion_type()]

    def encoder_flops(self, seconds: float, padded: bool = False) -> float:
        attended = self.window_seconds * self.frames_a_second * padded
        attention = 4 * self.architecture.depth() * self.width * attended
        return seconds * self.frames_a_second * (2 * self.encoder_weights + attention)

    def scoring_flops(self, size: Size) -> float:
        seconds = max(size.seconds, size.utterances * self.window_seconds)
        return self.encoder_flops(seconds, padded=True) * (1 + self.head_share)

    def padded_in_training(self, seconds: float) -> float:
        return seconds / _WINDOW_FILL if self.is_whisper else seconds


def is_at_hand(name: str) -> bool:
    """Say whether the model is a folder, or has its weights in the hub's cache."""
    hub = importlib.import_module("huggingface_hub")
    with contextlib.suppress(ValueError):  # It is no name that the hub could have.
        return Path(name).is_dir() or isinstance(hub.try_to_load_from_cache(name, _WEIGHTS), str)
    return False


def describe_download(name: str) -> str:
    hub, size = importlib.import_module("huggingface_hub"), ""
    with contextlib.suppress(Exception):  # Weights may be in other files, and this is only a note.
        size = f", {hub.get_hf_file_metadata(hub.hf_hub_url(name, _WEIGHTS)).size / 1e9:.2g} GB,"
    return f"Downloading {name}{size} into {hub.constants.HF_HUB_CACHE}."


@contextlib.contextmanager
def offline_if_unreachable(names: Sequence[str]) -> Iterator[bool]:
    """Ask the hub once, and yield whether it answers. Its client would retry each file."""
    hub = importlib.import_module("huggingface_hub")
    was_offline = is_offline = hub.constants.HF_HUB_OFFLINE
    if remote := [name for name in names if not Path(name).is_dir()]:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(remote[0], _WEIGHTS))
        except (hub.errors.HfHubHTTPError, ValueError):  # These are answers, or a wrong name.
            pass
        except Exception:  # Each version of the client has its own kinds for a lost connection.
            is_offline = True
    hub.constants.HF_HUB_OFFLINE = is_offline
    try:
        yield not is_offline
    finally:
        hub.constants.HF_HUB_OFFLINE = was_offline


def no_model_error(reasons: dict[str, str]) -> InputError:
    listed = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
    return InputError(
        f"No model can be used.{listed}\nConnect to the network, or copy a model's folder to this "
        "machine and give it as --models."
    )
