"""Read CSV or TSV with a path and a text column, such as SpeechBrain's or LJ Speech's."""

from collections.abc import Iterator

from asr.data import MissingSplit, Source, Utterance, protocol_classes, read_list
from asr.data.readers.columns import read_subset

_SUFFIXES = [".csv", ".tsv", ".jsonl", ".txt"]


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    try:
        patterns = [f"{folder}{{}}/metadata{end}" for folder in ("", "data/") for end in _SUFFIXES]
        path = source.find(name, patterns)
    except MissingSplit:
        try:
            return read_subset(source, name, _SUFFIXES)
        except MissingSplit:
            if name != "train" or not any(source.root.glob("metadata.*")):
                raise
            path = source.find(name, [f"metadata{end}" for end in _SUFFIXES])
    return read_list(source, path)


Preprocessor, Dataset = protocol_classes(read_split)
