"""Encode an utterance's audio for playback on an HTML page."""

import io
from pathlib import Path

import soundfile

from asr.data import audio
from asr.data.utterance import Audio
from asr.support.errors import InputError

_RATE, _SECONDS = 16_000, 30


def encode_clip(where: Audio) -> bytes | None:
    """Return the start of the audio as FLAC, or None unless it is in a file that can be read."""
    if where.kind == "command" or not Path(where.source).is_file():
        return None
    try:
        excerpt = where._replace(duration_seconds=min(audio.probe(where).seconds, _SECONDS))
        return encode_flac(excerpt)
    except InputError:
        return None


def encode_flac(where: Audio) -> bytes:
    clip = io.BytesIO()
    soundfile.write(clip, audio.load(where, _RATE).clip(-1, 1), _RATE, format="FLAC")
    return clip.getvalue()
