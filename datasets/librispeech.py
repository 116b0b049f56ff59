"""Read LibriSpeech from its own tree, or from one JSON lines file for each subset."""

from collections.abc import Iterator
from pathlib import Path

from asr.data import Audio, MissingSplit, Source, Utterance, protocol_classes, read_list

_SUBSETS = {
    "train": ["train-clean-100"],
    "validation": ["dev-clean"],
    "test": ["test-clean", "test-other"],
}
_FORMS = ["{}.json", "{}/", "LibriSpeech/{}/"]


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    for path in _subsets(source, name):
        yield from _read_tree(source, path) if path.is_dir() else read_list(source, path)


def _subsets(source: Source, name: str) -> list[Path]:
    paths, missing = [], []
    for subset in _SUBSETS.get(name, [name]):
        try:
            paths.append(source.find(subset, _FORMS))
        except MissingSplit as error:
            missing.append(error)
    if not paths:
        # Try other downloads, such as train-clean-5, and corpora that only borrow the layout.
        folders = source.entries(source.root / "LibriSpeech") or source.entries(source.root)
        try:
            paths = source.named_for(name, filter(Path.is_dir, folders))
        except MissingSplit:
            raise missing[0] from None
    if missing:
        source.note(f"The {name} split is {', '.join(path.name for path in paths[:5])}.")
    return paths


def _read_tree(source: Source, folder: Path) -> Iterator[Utterance]:
    files = list(source.walk(folder))
    unlisted = {path for path in files if path.suffix == ".flac"}
    for transcripts in (path for path in files if path.name.endswith(".trans.txt")):
        for number, line in source.lines(transcripts):
            identifier, *words = line.split()
            path = transcripts.parent / f"{identifier}.flac"
            origin = f"{transcripts}, line {number}"
            unlisted.discard(path)
            speaker = identifier.partition("-")[0]
            yield Utterance(identifier, Audio(str(path)), " ".join(words), speaker, origin=origin)
    for path in sorted(unlisted):
        source.reject(
            str(path), "no .trans.txt beside it has its text. Add a line.", "missing text"
        )


Preprocessor, Dataset = protocol_classes(read_split)
