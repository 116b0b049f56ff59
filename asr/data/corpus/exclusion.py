"""Read and write `data.exclude` lists. Each line names an utterance by its identity or its id."""

import contextlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.data.corpus import identity
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.index import key_of
from asr.support.errors import InputError
from asr.support.files import read_lines


class _Entry(NamedTuple):
    id: str
    identity: str  # If this is set, the id is only for people to read.
    origin: str


def as_line(corpus: Corpus, position: int) -> str:
    """Return the line that excludes the utterance at `position`."""
    written = identity.as_text(corpus.identity_of(position))
    return f"{' '.join(corpus[position].id.split())}\t{written}\n"


def find(corpus: Corpus, path: Path) -> tuple[ndarray, list[str]]:
    """Return a mask of the utterances that the list names, and the names that match none."""
    entries = [_parse_entry(line, f"{path}, line {number}") for number, line in read_lines(path)]
    by_audio = [entry for entry in entries if entry.identity]
    listed, identities = identity.from_texts(e.identity for e in by_audio), corpus.identities
    mask = identity.are_among(identities, listed)
    in_corpus = identity.are_among(listed, identities[mask])
    unknown = [entry.id or entry.identity for entry, known in zip(by_audio, in_corpus) if not known]

    by_id = {entry.id: entry for entry in entries if not entry.identity}
    for name, positions in _positions_of(corpus, list(by_id)).items():
        if not positions:
            unknown.append(name)
            continue
        is_first = identity.are_among(identities[positions], identities[positions[:1]])
        if not is_first.all():
            first, other = (corpus[positions[n]].origin for n in (0, is_first.argmin()))
            raise InputError(
                f"{by_id[name].origin}: {name} is the id of both {first} and {other}, which have "
                "different audio. Take the line that asr.audit writes for the one that you mean, "
                "or give the two different ids."
            )
        mask[positions] = True
    return mask, unknown


def _parse_entry(line: str, origin: str) -> _Entry:
    if re.match(r'\s*\{\s*"', line):
        with contextlib.suppress(ValueError, RecursionError):
            row = json.loads(line)
            name, written = str(row.get("id", "")), str(row.get("identity", ""))
            if identity.is_identity(written) if written else name:
                return _Entry(name, written, origin)
        raise InputError(
            f'{origin}: not JSON with an "id" or a whole "identity". Write the utterance\'s id.'
        )
    *before, last = line.rsplit(maxsplit=1)
    if identity.is_identity(last):
        return _Entry("".join(before).strip(), last, origin)
    return _Entry(line.strip(), "", origin)


def _positions_of(corpus: Corpus, ids: list[str]) -> dict[str, list[int]]:
    # A key hashes the id without the number that tells files of one name apart.
    keys = [key_of(form) for name in ids for form in (name, name.rpartition("-")[0])]
    positions: dict[str, list[int]] = {name: [] for name in ids}
    for position in np.isin(corpus.keys, keys).nonzero()[0].tolist():
        positions.get(corpus[position].id, []).append(position)
    return positions
