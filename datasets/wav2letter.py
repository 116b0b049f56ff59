"""Read wav2letter lists: an id, an audio path, a size and the text on each line."""

import re
from collections.abc import Iterator

from asr.data import Audio, Source, Utterance, protocol_classes

# A path may hold spaces, so it ends at the first field that is a number.
_LINE = re.compile(r"\s*(\S+)\s+(.+?)\s+(\d+[.,]?\d*(?:[eE][-+]?\d+)?)(?:\s+(.*))?")


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    path = source.list_file(name, [".lst"])
    for number, line in source.lines(path):
        origin = f"{path}, line {number}"
        if not (match := _LINE.fullmatch(line)):
            source.reject(origin, "write it as: id, audio path, size, text.")
            continue
        # The size is usually milliseconds. Where it is not, indexing finds out and measures.
        seconds = float(match[3].replace(",", ".")) / 1000
        audio = Audio(source.locate(match[2], path))
        yield Utterance(match[1], audio, match[4] or "", seconds=seconds, origin=origin)


Preprocessor, Dataset = protocol_classes(read_split)
