"""The size of the chunks in which a user wants a model to hear."""

from asr.models import Model
from asr.support.errors import InputError
from asr.support.log import log_once

_TAIL_SECONDS = 0.24


def tail_samples(model: Model, sample_rate: int) -> int:
    """The zeros that follow the audio, since a streaming model writes a letter after its sound."""
    return round(_TAIL_SECONDS * sample_rate) if model.chunking else 0


def chunk_frames(model: Model, seconds: float | None) -> int:
    """In frames of emissions. Without `seconds`, the model's usual size."""
    if not (chunking := model.chunking):
        raise InputError(
            "This model needs a whole utterance at once, so it cannot stream. Train one with "
            "model_type conformer and model.streaming true, as librispeech/mini_streaming does."
        )
    if seconds is None:
        return chunking.usual
    if not 0 < seconds <= 60:
        raise InputError(f"chunk_seconds is {seconds}. Give a number above 0 and up to 60.")
    frames, unit = chunking.frames_in(seconds), chunking.frame_seconds
    if abs(frames * unit - seconds) > 1e-6:
        log_once(f"A chunk is whole frames of {unit:g} s, so it takes {frames * unit:g} s.")
    if frames < chunking.fewest:
        log_once(f"The model was trained on chunks of {chunking.fewest * unit:g} s or more.")
    return frames


def hear_in_chunks(model: Model, seconds: float | None) -> None:
    """From now on, a whole utterance gets the emissions that a stream of it would."""
    frames = chunk_frames(model, seconds)
    assert model.chunking
    model.chunking.in_evaluation = frames
