"""Define what a corpus reader produces: tuples without samples, which are cheap in bulk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple


class Audio(NamedTuple):
    """An `Audio` says where an utterance's samples are stored."""

    source: str  # A file's absolute path, or a shell command that writes audio.
    offset_seconds: float = 0.0
    duration_seconds: float | None = None  # None reads to the end.
    channel: int | None = None  # None mixes all channels.
    # A "head" is a file's first `duration_seconds`, or the whole file if it is about that long.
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
    identity: str = ""  # The corpus may state it, in the form of `corpus/identity.py`.
    split: str = ""  # The value in the list's split column.
    language: str = ""  # As the corpus writes it. Only a model that is told the language reads it.
    # Its row's cells by their columns' names. An index keeps only those of `data.score_by`.
    columns: Mapping[str, Any] | None = None


class ModelLabelled(Utterance):
    """A model wrote this utterance's text. It may be trained on, but never validated on."""

    __slots__ = ()


def speaker_by_folder(inside: Path) -> str:
    """Return the top folder of a path inside a corpus, which usually holds one speaker."""
    return inside.parts[0] if len(inside.parts) > 1 else ""
