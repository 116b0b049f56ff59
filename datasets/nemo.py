"""NeMo manifests: JSON lines with `audio_filepath`. `offset` and `duration` cut a segment."""

from collections.abc import Iterator

from asr.data import Source, Utterance, protocol_classes, read_list


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    path = source.list_file(name, [".json", ".jsonl", ".txt", ".manifest"])
    return read_list(source, path, source.config.duration_cuts)


Preprocessor, Dataset = protocol_classes(read_split)
