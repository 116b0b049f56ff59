"""Files that give the times and texts of a long recording: ELAN's, Praat's, subtitles, labels."""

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
    """A `.txt` file is one only if it holds Audacity's labels."""
    try:
        return (
            has_labels(path) if path.suffix.lower() == ".txt" else path.suffix.lower() in SUFFIXES
        )
    except InputError:  # Then it is no text at all.
        return False


def by_recording(
    files: Iterable[Path], recordings: Iterable[Path]
) -> dict[Path | None, list[Path]]:
    """The annotation files among `files`, under the recording that each is named for, or None.

    `talk.wav` has `talk.eaf`, `talk.wav.srt` and `talk.en.vtt`, in any case.
    """
    named: dict[str, Path] = {}
    # Of talk.mp4 and talk.wav, the second is the sound that was taken out of the first.
    for path in sorted(recordings, key=lambda path: path.suffix.lower() in (".wav", ".flac")):
        named[str(path).lower()] = named[str(path.with_suffix("")).lower()] = path
    found = collections.defaultdict(list)
    for path in files:
        if is_annotation(path):
            stem = path.with_suffix("")
            stems = (
                [stem, stem.with_suffix("")] if _LANGUAGE_CODE.fullmatch(stem.suffix) else [stem]
            )
            owners = (named.get(str(stem).lower()) for stem in stems)
            found[next(filter(None, owners), None)].append(path)
    return found


def read_tiers(paths: list[Path], recording: Path) -> tuple[list[Tier], list[Path]]:
    """The tiers of one recording, and those of its files that were passed over as copies."""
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
