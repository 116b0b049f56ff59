"""What a corpus reader produces. They hold no samples, and are tuples to be cheap in bulk."""

from pathlib import Path
from typing import Literal, NamedTuple


class Audio(NamedTuple):
    """Where an utterance's samples are."""

    source: str  # A file's absolute path, or a shell command that writes audio.
    offset_seconds: float = 0.0
    duration_seconds: float | None = None  # None reads to the end.
    channel: int | None = None  # None mixes all of them.
    # A "head" is a file's start, for its duration or to its end if that comes about as soon.
    kind: Literal["file", "head", "command", "member", "parquet"] = "file"
    # A command's working folder, a member's "start:size" in bytes, or a cell's "group:row:column".
    place: str = ""


class Utterance(NamedTuple):
    id: str  # If empty, the audio file's name stands in.
    audio: Audio
    text: str
    speaker: str = ""
    # The length that the corpus states. It plans batches, and never cuts audio.
    seconds: float | None = None
    origin: str = ""  # The file and line that describe it, for messages.
    identity: str = ""  # As `corpus/identity.py` writes it, if the corpus states it.
    split: str = ""  # What its list's split column says.


class ModelLabelled(Utterance):
    """One whose text a model wrote. It may be trained on, and is never validated on."""

    __slots__ = ()


def speaker_by_folder(inside: Path) -> str:
    """Given a recording's path in its corpus: the subfolders usually hold one speaker each."""
    return inside.parts[0] if len(inside.parts) > 1 else ""
