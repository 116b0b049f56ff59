"""Read CMU's AN4 in its own layout, and lower-case its texts.

It has no validation set, so every tenth training speaker, from the sixth, is held out.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from asr.data import Audio, MissingSplit, Source, Utterance, protocol_classes

_LINE = re.compile(r"(?P<text>.*)\((?P<id>[^()]+)\)\s*")


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    if name not in ("train", "validation", "test"):
        raise MissingSplit(f"AN4 has no split {name}. Choose train, validation or test.")
    part = "test" if name == "test" else "train"
    listing = source.find(part, ["etc/an4_{}.fileids"])
    files = [PurePosixPath(line.strip()) for _, line in source.lines(listing)]
    by_id = {file.name: file for file in files}
    held_out = sorted({file.parent.name for file in files})[5::10]

    transcription = source.find(part, ["etc/an4_{}.transcription"])
    for number, line in source.lines(transcription):
        origin = f"{transcription}, line {number}"
        if not (match := _LINE.fullmatch(line)) or not (file := by_id.pop(match["id"], None)):
            source.reject(origin, f"it must end with an id from {listing.name}, in brackets.")
        elif name == "test" or (file.parent.name in held_out) == (name == "validation"):
            text = re.sub("</?s>", "", match["text"]).lower()
            forms = [
                source.root / "wav" / f"{file}{suffix}" for suffix in (".wav", ".sph", ".flac")
            ]
            audio = Audio(str(next((path for path in forms if path.exists()), forms[0])))
            yield Utterance(file.name, audio, text, file.parent.name, origin=origin)
    for identifier in by_id:
        source.reject(str(listing), f"{identifier} has no line in {transcription.name}. Add one.")


Preprocessor, Dataset = protocol_classes(read_split)
