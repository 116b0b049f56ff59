"""Read long recordings, each beside an ELAN, TextGrid, SRT, VTT or Audacity file of its name."""

from collections.abc import Iterator
from pathlib import Path

from asr.data import Source, Utterance, audio, protocol_classes
from asr.data.readers import annotations
from asr.data.readers.annotations.recordings import AnnotatedRecordings


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    files, reader = _files_of(source, name), AnnotatedRecordings(source, name)
    recordings = [path for path in files if path.suffix.lower() in audio.SUFFIXES]
    annotated = annotations.group_by_recording(files, recordings)
    for path in annotated.get(None, ()):
        message = "it has no audio of its name beside it. Add or remove it."
        source.reject(str(path), message, "missing audio")
    stems = {path.with_suffix("") for path in annotated if path}
    for recording in recordings:
        if recording in annotated:
            yield from reader.utterances(recording, annotated[recording])
        elif recording.with_suffix("") not in stems:
            message = "it has no annotation file. Add one, or move it away and use asr.label."
            source.reject(str(recording), message, "missing text")
    reader.note_tiers()


def _files_of(source: Source, name: str) -> list[Path]:
    """List a subset's files. A `data_path` that is one annotation file is the training set."""
    root = source.root
    if not root.is_file():
        return source.files_of(name)
    source.named_for(name, [root])
    beside = [path for path in source.entries(root.parent) if path.suffix.lower() in audio.SUFFIXES]
    return [root, *filter(None, annotations.group_by_recording([root], beside))]


Preprocessor, Dataset = protocol_classes(read_split)
