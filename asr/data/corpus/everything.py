"""All the subsets of a corpus as one, for scoring a corpus whose splits are not known."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from asr.data import audio
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.index import Index
from asr.data.readers.source import MissingSplit
from asr.support.errors import InputError

_USUAL = ("train", "validation", "test")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|dev|val|valid|validation|test|eval)(?![a-z])")


def read_everything(root: Path, read_split: Callable[[str], Corpus]) -> tuple[Corpus, list[str]]:
    """The usual splits, and each list or folder with a split's word in its name.

    A corpus without the usual splits is all of its lists and folders. The names of any lists that
    were left out come second.
    """
    unread: list[str] = []

    def found(names: Iterable[str]) -> list[Index]:
        indexes = []
        for name in names:
            try:
                indexes += read_split(name).indexes
            except MissingSplit:
                continue
            except InputError as error:
                if name in _USUAL:
                    raise
                unread.append(f"{name} ({error})")  # It was a guess, and may be no list at all.
        return [index for index in indexes if len(index) or index.meta["rejected"]]

    entries = sorted([*root.glob("[!.]*"), *root.glob("LibriSpeech/*")])
    entries = [path for path in entries if path.suffix.lower() not in {*audio.SUFFIXES, ".txt"}]
    indexes = found(["train"] if root.is_file() else _USUAL)
    others = dict.fromkeys(path.name.partition(".")[0] for path in entries)
    names = [name for name in others if not indexes or _SPLIT_WORD.search(name)]
    indexes += found([name for name in names if name not in _USUAL])
    if not indexes:
        raise InputError(f"{root} holds no utterances. Give the folder of lists, or one list.")

    read = {Path(path) for index in indexes for path in index.meta["consulted"]}
    kinds = {path.suffix for path in entries if path in read and path.is_file()} - {""}
    unread += [str(path) for path in entries if path.suffix in kinds and path not in read]
    # A split may come twice, as dev does beside validation.
    distinct = {(len(index), index[0].origin if len(index) else ""): index for index in indexes}
    return Corpus(list(distinct.values())), unread
