"""Read all the subsets in a corpus's folder as one, and find the recordings that are in none."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from asr.data import audio
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.index import Index
from asr.data.readers.source import MissingSplit
from asr.data.readers.split_names import SPLITS, split_named_in
from asr.data.readers.walking import files_below
from asr.support.errors import InputError

_WITH_AUDIO = audio.SUFFIXES | {".parquet", ".tar"}
_MOST_FILES = 2_000_000  # Stop the search here, since a list may lie at the top of a file server.


def read_everything(root: Path, read_split: Callable[[str], Corpus]) -> tuple[Corpus, list[str]]:
    """Read the usual splits, and each list or folder with a split's word in its name.

    If the corpus has none of the usual splits, read all of its lists and folders. Return the
    corpus and the names of any lists that were left out.
    """
    unread: list[str] = []

    def read_indexes(names: Iterable[str]) -> list[Index]:
        indexes = []
        for name in names:
            try:
                indexes += read_split(name).indexes
            except MissingSplit:
                continue
            except InputError as error:
                if name in SPLITS:
                    raise
                unread.append(f"{name} ({error})")  # It was a guess, and may be no list at all.
        return [index for index in indexes if len(index) or index.meta["rejected"]]

    entries = sorted([*root.glob("[!.]*"), *root.glob("LibriSpeech/*")])
    entries = [path for path in entries if path.suffix.lower() not in {*audio.SUFFIXES, ".txt"}]
    indexes = read_indexes(["train"] if root.is_file() else SPLITS)
    others = dict.fromkeys(path.name.partition(".")[0] for path in entries)
    names = [name for name in others if not indexes or split_named_in(name)]
    indexes += read_indexes([name for name in names if name not in SPLITS])
    if not indexes:
        raise InputError(f"{root} holds no utterances. Give the folder of lists, or one list.")

    read = {Path(path) for index in indexes for path in index.meta["consulted"]}
    kinds = {path.suffix for path in entries if path in read and path.is_file()} - {""}
    unread += [str(path) for path in entries if path.suffix in kinds and path not in read]
    # A split may come twice, as dev does beside validation.
    distinct = {(len(index), index[0].origin if len(index) else ""): index for index in indexes}
    return Corpus(list(distinct.values())).without_dropped(), unread


def unlisted_recordings(folder: str, indexes: Iterable[Index]) -> list[str]:
    """List the audio files below a folder that the indexes neither hold nor report as faulty."""
    real_folder = functools.cache(os.path.realpath)

    def key_of(path: str) -> int:
        parent, _, name = path.rpartition("/")
        return hash((real_folder(parent), name))

    listed: set[int] = set()
    for index in indexes:
        listed.update(key_of(finding.origin) for finding in index.findings)
        for source, kind, _ in index.recordings():
            if kind == "command":  # There is no telling which files it reads.
                return []
            listed.add(key_of(source))
    unlisted = []
    with contextlib.suppress(OSError):
        for path in itertools.islice(files_below(folder), _MOST_FILES):
            if path[path.rfind(".") :].lower() in _WITH_AUDIO and key_of(path) not in listed:
                unlisted.append(path.removeprefix(f"{folder}/"))
    return unlisted
