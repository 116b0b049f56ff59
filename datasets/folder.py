"""A folder of audio, each file with its text beside it in a `.txt` or `.lab` file."""

import re
from collections.abc import Iterator
from pathlib import Path

from asr.data import Audio, Source, Utterance, protocol_classes
from asr.data.audio import SUFFIXES, AudioError, try_probe
from asr.data.utterance import speaker_by_folder
from asr.support.errors import InputError

_TEXT_ENDINGS = (".txt", ".lab", ".normalized.txt")
_NOT_TRANSCRIPTS = ("readme", "license", "licence", "copying")


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    files, top = source.files_of(name), source.folder_of(name)
    texts = {str(p).lower(): p for p in files if p.name.lower().endswith(_TEXT_ENDINGS)}
    recordings = [path for path in files if path.suffix.lower() in SUFFIXES]
    for path in recordings:
        stems = (str(path.with_suffix("")).lower(), str(path).lower())
        beside = (texts.get(stem + ending) for stem in stems for ending in _TEXT_ENDINGS)
        if not (transcript := next(filter(None, beside), None)):
            source.reject(str(path), f"it has no text. Write {path.stem}.txt.", "missing text")
            continue
        try:
            text = " ".join(line for _, line in source.lines(transcript))
        except InputError as error:
            source.reject(str(transcript), str(error))
            continue
        if source.text.version > 1:
            text = _without_sample_range(source, text, path, transcript)
        speaker = speaker_by_folder(path.relative_to(top))
        yield Utterance("", Audio(str(path)), text, speaker, origin=str(transcript))

    voiced = {(path.parent, path.name.partition(".")[0].lower()) for path in recordings}
    for path in texts.values():
        stem = path.name.partition(".")[0].lower()
        if (path.parent, stem) not in voiced and stem not in _NOT_TRANSCRIPTS:
            source.reject(
                str(path), "it has no audio beside it. Add or remove it.", "missing audio"
            )


def _without_sample_range(source: Source, text: str, recording: Path, transcript: Path) -> str:
    """TIMIT writes the first and the last sample before each text."""
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s+(\d{4,10})\s+(.*)", text)):
        return text
    if isinstance(whole := try_probe(Audio(str(recording))), AudioError):  # Indexing reports it.
        return text
    if int(match[1]) < whole.rate and abs(int(match[2]) / whole.rate - whole.seconds) < 0.5:
        source.note("A range of samples before a text, as TIMIT has it, is no part of that text.")
        return match[3]
    if match[1] == "0":
        source.note(
            f"{transcript} starts with two numbers that are no range of its audio: they are text."
        )
    return text


Preprocessor, Dataset = protocol_classes(read_split)
