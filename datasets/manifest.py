"""Read `train.json`, `validation.json` and `test.json`: JSON lines with `audio` and `text`."""

from collections.abc import Iterator

from asr.data import Source, Utterance, protocol_classes
from asr.data.readers.columns import read_subset


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    return read_subset(source, name, [".json", ".jsonl"])


Preprocessor, Dataset = protocol_classes(read_split)
