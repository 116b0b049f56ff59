"""Read the Wall Street Journal corpus from JSON lines with `audio`, `text` and `duration`."""

from collections.abc import Iterator

from asr.data import Source, Utterance, protocol_classes, read_list

_SUBSETS = {"train": "train_si284", "validation": "dev_93", "test": "eval_92"}


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    return read_list(source, source.list_file(_SUBSETS.get(name, name), [".json", ".jsonl"]))


Preprocessor, Dataset = protocol_classes(read_split)
