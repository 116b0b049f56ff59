"""Read one language of Common Voice: `train.tsv`, `dev.tsv` and `test.tsv` beside `clips/`.

Its spontaneous speech is one table with a split column, beside `audios/`.
"""

from collections.abc import Iterator

from asr.data import Source, Utterance, protocol_classes
from asr.data.readers.columns import read_subset


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    return read_subset(source, name, [".tsv"])


Preprocessor, Dataset = protocol_classes(read_split)
