"""Read the times and texts of long recordings from ELAN, Praat, subtitle and label files."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path

from asr.data.readers.annotations.audacity import has_labels, read_labels
from asr.data.readers.annotations.elan import read_eaf
from asr.data.readers.annotations.praat import read_textgrid
from asr.data.readers.annotations.subtitles import read_subtitles
from asr.data.readers.annotations.tier import Tier
from asr.support.errors import InputError

# Where a recording has several kinds, the first is the original and the others are its exports.
SUFFIXES = (".eaf", ".textgrid", ".vtt", ".srt", ".txt")

_LANGUAGE_CODE = re.compile(r"\.[A-Za-z]{2,3}([-_]\w+)*")


def is_annotation(path: Path) -> bool:
    """Return True for an annotation file. A `.txt` file counts only if it has Audacity's labels."""
    suffix = path.suffix.lower()
    try:
        return has_labels(path) if suffix == ".txt" else suffix in SUFFIXES
    except InputError:  # The file is not text at all.
        return False


def group_by_recording(
    files: Iterable[Path], recordings: Iterable[Path]
) -> dict[Path | None, list[Path]]:
    """Group the annotation files in `files` by the recording they are named for, or under None.

    `talk.wav` has `talk.eaf`, `talk.wav.srt` and `talk.en.vtt`, in any case.
    """
    by_name: dict[str, Path] = {}
    # Prefer talk.wav to talk.mp4, since it is the audio that was extracted from the video.
    for path in sorted(recordings, key=lambda path: path.suffix.lower() in (".wav", ".flac")):
        by_name[str(path).lower()] = by_name[str(path.with_suffix("")).lower()] = path
    groups = collections.defaultdict(list)
    for path in filter(is_annotation, files):
        stem = path.with_suffix("")
        stems = [stem, stem.with_suffix("")] if _LANGUAGE_CODE.fullmatch(stem.suffix) else [stem]
        owners = (by_name.get(str(stem).lower()) for stem in stems)
        groups[next(filter(None, owners), None)].append(path)
    return groups


def read_tiers(paths: list[Path], recording: Path) -> tuple[list[Tier], list[Path]]:
    """Return one recording's tiers, and the annotation files that were skipped as copies."""
    paths = sorted(paths, key=lambda path: SUFFIXES.index(path.suffix.lower()))
    first, *others = paths
    if first.suffix.lower() == ".eaf":
        return read_eaf(first, recording), others
    if first.suffix.lower() == ".textgrid":
        return read_textgrid(first), others
    if first.suffix.lower() == ".txt":
        return [read_labels(first)], others
    languages: dict[str, Path] = {}
    for path in (path for path in paths if path.suffix.lower() != ".txt"):
        languages.setdefault(_language_of(path, recording), path)
    tiers = [read_subtitles(path, language) for language, path in languages.items()]
    return tiers, [path for path in paths if path not in languages.values()]


def _language_of(subtitles: Path, recording: Path) -> str:
    is_plain = subtitles.stem.lower() in (recording.stem.lower(), recording.name.lower())
    code = Path(subtitles.stem).suffix
    return code[1:] if _LANGUAGE_CODE.fullmatch(code) and not is_plain else "subtitles"
