"""Recognise a corpus's layout, and read it with that module."""

import importlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from asr.data import Source, Utterance, protocol_classes
from asr.data.audio import SUFFIXES
from asr.data.readers import annotations
from asr.data.readers.columns import is_list
from asr.support.errors import InputError

_LIST_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".lst", ".manifest")
_FILES_LOOKED_AT = 200
_WAV2LETTER = re.compile(r"[^\s{\[,;|]+ \S+\.(wav|flac) \d+\.?\d* ")


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    layout = recognise(source)
    source.note(f"{source.root} has the layout of the dataset module {layout}.")
    return importlib.import_module(f"{__package__}.{layout}").read_split(source, name)


def recognise(source: Source) -> str:
    root = source.root
    if root.is_file():
        return _layout_of_file(source, root)
    top = [path for path in source.entries(root) if path.is_file()]
    names = {path.name.removesuffix(".gz") for path in top}
    below = list(itertools.islice(source.walk(root), _FILES_LOOKED_AT))
    suffixes = {path.suffix.lower() for path in top + below}
    lists = [p for p in top if Path(p.name.removesuffix(".gz")).suffix.lower() in _LIST_SUFFIXES]
    lists.sort(key=lambda path: "train" not in path.name)

    recordings = [path for path in top + below if path.suffix.lower() in SUFFIXES]
    is_annotated = any(annotations.by_recording(top + below, recordings))
    # Beside annotation files, metadata is often a spreadsheet or an archive's XML.
    ends = (".csv*", ".tsv*", ".jsonl*", ".txt*") if is_annotated else (".*",)
    places = ("", "train/", "data/train/")
    metadata = [p for place in places for end in ends for p in root.glob(f"{place}metadata{end}")]

    def has(*patterns: str) -> bool:
        return any(any(root.glob(pattern)) for pattern in patterns)

    evidence = {
        "an4": has("etc/an4_train.fileids"),
        "kaldi": has("wav.scp*", "*/wav.scp*", "data/*/wav.scp*"),
        "webdataset": "shards.json" in names,
        "wsj": "train_si284.json" in names,
        "librispeech": "train-clean-100.json" in names,
        "lhotse": any("cuts" in path.name or "supervision" in path.name for path in lists),
        "parquet": ".parquet" in suffixes,
        "table": any(not is_annotated or is_list(source, path) for path in metadata),
    }
    if layout := next((name for name, found in evidence.items() if found), None):
        return layout
    if has("*/*/*/*.trans.txt", "LibriSpeech/*/*/*/*.trans.txt", "*/*/*.trans.txt"):
        return "librispeech"
    stems = {path.with_suffix("") for path in below if path.suffix.lower() in SUFFIXES}
    beside = any(
        stem.with_name(stem.name + end).exists() for stem in stems for end in (".txt", ".lab")
    )
    if beside and not (lists and "train" in lists[0].name):
        return "folder"
    lists = lists or [path for path in top if path.suffix == ".txt"]
    if lists and (not is_annotated or any(_lists_texts(source, path) for path in lists)):
        return _layout_of_file(source, lists[0])
    if ".tar" in suffixes:
        return "webdataset"
    if len(inside := source.entries(root)) == 1 and inside[0].is_dir():
        source.root = inside[0]  # Archives often unpack into a folder in a folder.
        return recognise(source)
    if is_annotated:
        return "annotations"
    hint = ""
    if found := [
        p
        for depth in range(1, 4)
        for end in _LIST_SUFFIXES
        for p in root.glob("*/" * depth + f"*{end}")
    ]:
        hint = f" There is a list in {found[0].parent}, which may be the folder that you mean."
    raise InputError(
        f"The layout of {root} is not one of those in docs/data.md. Set data.dataset, or point "
        f"data.data_path at the folder that holds the lists.{hint}"
    )


def _lists_texts(source: Source, path: Path) -> bool:
    """A table of speakers or of recordings, or a video's details, does not."""
    if "train" in path.name:
        return True
    is_table = path.suffix.lower() in (".csv", ".tsv") or path.stem == "metadata"
    if is_table and not is_list(source, path):
        return False
    start = " ".join(line for _, line in itertools.islice(source.lines(path), 3)).lower()
    return not path.name.endswith(".info.json") and any(suffix in start for suffix in SUFFIXES)


def _layout_of_file(source: Source, path: Path) -> str:
    name = path.name.lower()
    if name.endswith(annotations.SUFFIXES):
        return "annotations"
    if name.endswith((".parquet", ".tar")):
        return "parquet" if name.endswith(".parquet") else "webdataset"
    lines = [line for _, line in itertools.islice(source.lines(path), 50)]
    start = "\n".join(lines)
    if '"recording_id"' in start or '"supervisions"' in start or '"MonoCut"' in start:
        return "lhotse"
    if '"audio_filepath"' in start:
        return "nemo"
    if (".lst" in name and not start.lstrip().startswith(("{", "["))) or _WAV2LETTER.match(start):
        return "wav2letter"
    if "client_id" in start and ".tsv" in name:
        return "common_voice"
    return "manifest" if ".json" in name else "table"


Preprocessor, Dataset = protocol_classes(read_split)
