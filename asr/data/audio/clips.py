"""An utterance's audio, for a page to play."""

import io
from pathlib import Path

import soundfile

from asr.data import audio
from asr.data.utterance import Audio
from asr.support.errors import InputError

_RATE, _SECONDS = 16_000, 30


def clip_of(whole: Audio) -> bytes | None:
    """Its start as FLAC, if it is in a file that is still there."""
    if whole.kind == "command" or not Path(whole.source).is_file():
        return None
    try:
        excerpt = whole._replace(duration_seconds=min(audio.probe(whole).seconds, _SECONDS))
        samples = audio.load(excerpt, _RATE)
    except InputError:
        return None
    clip = io.BytesIO()
    soundfile.write(clip, samples.clip(-1, 1), _RATE, format="FLAC")
    return clip.getvalue()
