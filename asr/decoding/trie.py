"""Store strings as a trie in flat arrays. A letter is its code point."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.support.native.jit import inlined
from asr.text import WORDSEP

ROOT, NO_NODE = 0, -1
SEPARATOR = ord(WORDSEP)

_LETTER_BITS = 21


class Trie(NamedTuple):
    """Nodes are numbered by depth, then by parent and letter. So siblings are neighbours."""

    letters: ndarray  # The last letter of each node's string.
    parents: ndarray
    first_children: ndarray  # [nodes + 1]


def code_points(strings: Sequence[str]) -> tuple[ndarray, ndarray]:
    """Return all the strings' letters in a row, and each string's start and the last one's end."""
    letters = np.frombuffer("".join(strings).encode("utf-32-le"), np.int32).copy()
    return letters, np.cumsum([0, *map(len, strings)])


def build_trie(strings: Sequence[str]) -> tuple[Trie, ndarray]:
    """Return the trie, and the node of each string."""
    letters, starts = code_points(strings)
    nodes, lengths = np.zeros(len(strings), np.int64), np.diff(starts)
    levels, size = [np.zeros(1, np.int64)], 1
    for depth in range(lengths.max(initial=0)):
        is_longer = lengths > depth
        edges = nodes[is_longer] << _LETTER_BITS | letters[starts[:-1][is_longer] + depth]
        unique_edges, edge_indices = np.unique(edges, return_inverse=True)
        nodes[is_longer] = size + edge_indices
        levels.append(unique_edges)
        size += len(unique_edges)
    parents, last_letters = np.divmod(np.concatenate(levels), 2**_LETTER_BITS)
    first_children = 1 + parents[1:].searchsorted(np.arange(size + 1))
    return Trie(*(part.astype(np.int32) for part in (last_letters, parents, first_children))), nodes


@inlined
def child(trie: Trie, node: int, letter: int) -> int:
    low, high = trie.first_children[node], trie.first_children[node + 1]
    while low < high:
        middle = (low + high) >> 1
        if trie.letters[middle] == letter:
            return middle
        if trie.letters[middle] < letter:
            low = middle + 1
        else:
            high = middle
    return NO_NODE
