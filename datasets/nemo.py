"""Read NeMo manifests: JSON lines with `audio_filepath`. `offset` and `duration` cut a segment."""

from collections.abc import Iterator

from asr.data import Source, Utterance, protocol_classes
from asr.data.readers.columns import read_subset


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    suffixes = [".json", ".jsonl", ".txt", ".manifest"]
    return read_subset(source, name, suffixes, source.config.duration_cuts)


Preprocessor, Dataset = protocol_classes(read_split)
