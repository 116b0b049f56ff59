"""The list of `data.exclude`: an utterance's id on each line, or JSON lines that have one."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
from numpy import ndarray

from asr.data.corpus.corpus import Corpus
from asr.data.corpus.index import key_of
from asr.support.errors import InputError
from asr.support.files import read_lines


def read_ids(path: Path) -> list[str]:
    ids = []
    for number, line in read_lines(path):
        entry = line.strip()
        if re.match(r'\{\s*"', entry):
            entry = ""
            with contextlib.suppress(ValueError, KeyError):
                entry = str(json.loads(line)["id"])
            if not entry:
                raise InputError(
                    f'{path}, line {number}: not JSON with an "id". Write an utterance\'s id there.'
                )
        ids.append(entry)
    return list(dict.fromkeys(ids))


def find(corpus: Corpus, ids: list[str]) -> tuple[ndarray, list[str]]:
    """A mask of the utterances with these ids, and the ids that none has."""
    # A key hashes the id without the number that tells files of one name apart.
    forms = {form for name in ids for form in (name, name.rpartition("-")[0])}
    keys = list(map(key_of, forms))
    wanted, found, mask = set(ids), set(), np.isin(corpus.keys, keys)
    for position in mask.nonzero()[0].tolist():
        name = corpus[position].id
        mask[position] = name in wanted
        found.add(name)
    return mask, [name for name in ids if name not in found]
