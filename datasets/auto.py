"""Recognise a corpus's layout, and read it with that module."""

import collections
import importlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from asr.data import Source, Utterance, protocol_classes
from asr.data.audio import SUFFIXES
from asr.data.readers import annotations
from asr.data.readers.columns import why_no_list
from asr.data.readers.split_names import USUAL_SPLITS
from asr.support.errors import InputError, shortlist

_LIST_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".lst", ".manifest")
_LAYOUTS_BY_SUFFIX = {".parquet": "parquet", ".arrow": "arrow", ".tar": "webdataset"}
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
    is_annotated = any(annotations.group_by_recording(top + below, recordings))
    # Beside annotation files, metadata is often a spreadsheet or an archive's XML.
    ends = (".csv*", ".tsv*", ".jsonl*", ".txt*") if is_annotated else (".*",)
    prefixes = ["", *(f"{top}{split}/" for top in ("", "data/") for split in USUAL_SPLITS)]
    globs = [f"{prefix}metadata{end}" for prefix in prefixes for end in ends]
    metadata = [path for pattern in globs for path in root.glob(pattern)]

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
        "arrow": ".arrow" in suffixes and has("state.json", "*/state.json", "*/*/state.json"),
        "table": any(not why_no_list(source, path) for path in metadata),
    }
    if layout := next((name for name, matches in evidence.items() if matches), None):
        return layout
    if has("*/*/*/*.trans.txt", "LibriSpeech/*/*/*/*.trans.txt", "*/*/*.trans.txt"):
        return "librispeech"
    stems = {path.with_suffix("") for path in below if path.suffix.lower() in SUFFIXES}
    beside = any(
        stem.with_name(stem.name + end).exists() for stem in stems for end in (".txt", ".lab")
    )
    if beside and not (lists and "train" in lists[0].name and _lists_utterances(source, lists[0])):
        return "folder"
    lists += [path for path in top if path.suffix == ".txt"]
    if listing := next((path for path in lists if _lists_utterances(source, path)), None):
        return _layout_of_file(source, listing)
    if ".tar" in suffixes:
        return "webdataset"
    if len(inside := source.entries(root)) == 1 and inside[0].is_dir():
        source.root = inside[0]  # Archives often unpack into a folder in a folder.
        return recognise(source)
    if is_annotated:
        return "annotations"
    raise _not_understood(source, below, [*metadata, *lists])


def _lists_utterances(source: Source, path: Path) -> bool:
    """Accept lists and `train.json`, but not speaker tables, summaries or a video's details."""
    if path.name.partition(".")[0] in USUAL_SPLITS and path.suffix != ".txt":
        return True
    if not why_no_list(source, path):
        return True
    try:
        return _layout_of_file(source, path) in ("lhotse", "wav2letter")
    except InputError:
        return False


def _not_understood(source: Source, files: list[Path], tables: list[Path]) -> InputError:
    root = source.root
    counts = collections.Counter(path.suffix.lower() or "other" for path in files)
    held = shortlist(f"{count:,} {suffix}" for suffix, count in counts.most_common()) or "no"
    lines = [
        f"The layout of {root} is not one of those in docs/data.md. It has {held} files"
        f"{' and more' * (len(files) == _FILES_LOOKED_AT)}, and no list of audio with texts. Set "
        "data.dataset, or point data.data_path at the folder that holds the lists."
    ]
    patterns = ("*/" * depth + f"*{end}" for depth in range(1, 4) for end in _LIST_SUFFIXES)
    if deeper := next((path for pattern in patterns for path in root.glob(pattern)), None):
        lines.append(f"There is a list in {deeper.parent}, which may be the folder that you mean.")
    elif not SUFFIXES.isdisjoint(counts):
        lines.append("Put each recording's text in a .txt file beside it, or use asr.label.")
    lines += [
        f"Not a list: {why_no_list(source, path)}" for path in list(dict.fromkeys(tables))[:3]
    ]
    return InputError("\n".join(lines))


def _layout_of_file(source: Source, path: Path) -> str:
    name = path.name.lower()
    if annotations.is_annotation(path):
        return "annotations"
    if layout := _LAYOUTS_BY_SUFFIX.get(path.suffix.lower()):
        return layout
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
