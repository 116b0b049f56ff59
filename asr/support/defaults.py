"""The defaults that a command's flag shares with the Python library."""

from dataclasses import dataclass

CHUNK_SECONDS = 0.64  # The audio that a streaming model takes at a time.
RERUN_SECONDS = 1.0  # The new audio after which any other model runs again in a stream.
PAUSE_SECONDS = 0.8  # The pause that ends an utterance in a stream.
ADAPTING_MINUTES = 60
NUM_PIECES = 1000
TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class SubtitleStyle:
    line_length: int = 42  # In columns.
    lines: int = 2
    min_cue_seconds: float = 1.0
    max_cue_seconds: float = 7.0


@dataclass(frozen=True)
class ServingLimits:
    max_upload_mb: float = 100
    max_audio_seconds: float = 7200
    max_queue: int = 64
    max_streams: int = 8
