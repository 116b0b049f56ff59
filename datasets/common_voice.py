"""One language of Common Voice: `train.tsv`, `dev.tsv` and `test.tsv` beside `clips/`."""

from collections.abc import Iterator

from asr.data import Source, Utterance, protocol_classes, read_list


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    return read_list(source, source.list_file(name, [".tsv"]))


Preprocessor, Dataset = protocol_classes(read_split)
