"""NeMo manifests: JSON lines with `audio_filepath`. With an `offset`, `duration` cuts a segment."""

from collections.abc import Iterator

from asr.data import Source, Utterance, protocol_classes, read_list


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    return read_list(source, source.list_file(name, [".json", ".jsonl", ".txt", ".manifest"]))


Preprocessor, Dataset = protocol_classes(read_split)
