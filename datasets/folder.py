"""Read a folder of audio files, each with its text beside it in a `.txt` or `.lab` file.

A recording may have an annotation file instead.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from asr.data import Audio, Source, Utterance, protocol_classes
from asr.data.audio import SUFFIXES, AudioError, try_probe
from asr.data.readers import annotations
from asr.data.readers.annotations.audacity import are_labels
from asr.data.readers.annotations.recordings import AnnotatedRecordings
from asr.data.utterance import speaker_by_folder
from asr.support.errors import InputError

_TEXT_ENDINGS = (".txt", ".lab", ".normalized.txt")
_NOT_TRANSCRIPTS = ("readme", "license", "licence", "copying")
_CUE_TIMES = re.compile(r"\d:\d\d[.,]\d+ *--> *\d")
_TIMED_LINE = re.compile(r"\s*([\[(]?\d+:\d\d\b|\d[\d.]*\s+(\d+\.\d+|\d{4,})\s)")


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    files, annotated_reader = source.files_of(name), AnnotatedRecordings(source, name)
    texts = {str(p).lower(): p for p in files if p.name.lower().endswith(_TEXT_ENDINGS)}
    recordings = [path for path in files if path.suffix.lower() in SUFFIXES]
    annotated = annotations.group_by_recording(set(files) - set(texts.values()), recordings)
    for path in recordings:
        stems = (str(path.with_suffix("")).lower(), str(path).lower())
        beside = (texts.get(stem + ending) for stem in stems for ending in _TEXT_ENDINGS)
        if not (transcript := next(filter(None, beside), None)):
            if path in annotated:
                yield from annotated_reader.utterances(path, sorted(annotated[path]))
            else:
                source.reject(str(path), f"it has no text. Write {path.stem}.txt.", "missing text")
            continue
        try:
            lines = [line for _, line in source.lines(transcript)]
        except InputError as error:
            source.reject(str(transcript), str(error))
            continue
        if transcript.suffix.lower() == ".txt" and are_labels(lines):
            yield from annotated_reader.utterances(path, [transcript])
        elif _has_times(lines):
            message = (
                "its lines start with times, which are no part of what is said. Remove them, or "
                "save it as subtitles or as Audacity's labels."
            )
            source.reject(str(transcript), message)
        else:
            text = " ".join(lines)
            if source.text.version > 1:
                text = _without_sample_range(source, text, path, transcript)
            speaker = speaker_by_folder(source.inside_split(path, name))
            yield Utterance("", Audio(str(path)), text, speaker, origin=str(transcript))
    annotated_reader.note_tiers()

    audio_stems = {(path.parent, path.name.partition(".")[0].lower()) for path in recordings}
    for path in texts.values():
        stem = path.name.partition(".")[0].lower()
        if (path.parent, stem) not in audio_stems and stem not in _NOT_TRANSCRIPTS:
            source.reject(
                str(path), "it has no audio beside it. Add or remove it.", "missing audio"
            )


def _has_times(lines: list[str]) -> bool:
    """Return True for subtitles under another name, HTK's labels, or a text with time stamps."""
    timed = sum(bool(_TIMED_LINE.match(line)) for line in lines)
    return any(_CUE_TIMES.search(line) for line in lines) or timed > max(len(lines) / 3, 1)


def _without_sample_range(source: Source, text: str, recording: Path, transcript: Path) -> str:
    """Remove the numbers of the first and last sample, which TIMIT writes before each text."""
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s+(\d{4,10})\s+(.*)", text)):
        return text
    if isinstance(extent := try_probe(Audio(str(recording))), AudioError):  # Indexing reports it.
        return text
    if int(match[1]) < extent.rate and abs(int(match[2]) / extent.rate - extent.seconds) < 0.5:
        source.note("A range of samples before a text, as TIMIT has it, is no part of that text.")
        return match[3]
    if match[1] == "0":
        source.note(
            f"{transcript} starts with two numbers that are no range of its audio: they are text."
        )
    return text


Preprocessor, Dataset = protocol_classes(read_split)
