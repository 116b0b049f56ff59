"""A folder of audio, each file with its text beside it in a `.txt` or `.lab` file."""

from collections.abc import Iterator

from asr.data import Audio, Source, Utterance, protocol_classes
from asr.data.audio import SUFFIXES
from asr.errors import InputError

_TEXT_ENDINGS = (".txt", ".lab", ".normalized.txt")
_NOT_TRANSCRIPTS = ("readme", "license", "licence", "copying")


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    files, top = source.files_of(name), source.folder_of(name)
    texts = {str(p).lower(): p for p in files if p.name.lower().endswith(_TEXT_ENDINGS)}
    recordings = [path for path in files if path.suffix.lower() in SUFFIXES]
    for path in recordings:
        stems = (str(path.with_suffix("")).lower(), str(path).lower())
        beside = (texts.get(stem + ending) for stem in stems for ending in _TEXT_ENDINGS)
        if not (transcript := next(filter(None, beside), None)):
            source.reject(str(path), f"it has no text. Write {path.stem}.txt.", "missing text")
            continue
        try:
            text = " ".join(line for _, line in source.lines(transcript))
        except InputError as error:
            source.reject(str(transcript), str(error))
            continue
        # Folders below the split usually hold one speaker each.
        speaker = "/".join(path.relative_to(top).parts[:-1][:1])
        yield Utterance("", Audio(str(path)), text, speaker, origin=str(transcript))

    voiced = {(path.parent, path.name.partition(".")[0].lower()) for path in recordings}
    for path in texts.values():
        stem = path.name.partition(".")[0].lower()
        if (path.parent, stem) not in voiced and stem not in _NOT_TRANSCRIPTS:
            source.reject(
                str(path), "it has no audio beside it. Add or remove it.", "missing audio"
            )


Preprocessor, Dataset = protocol_classes(read_split)
