"""Words and phrases to favour, as an automaton over letters (Aho and Corasick, 1975).

A text earns a point for each letter of each hotword in it. While a match is only begun, its letters
are a promise, which keeps the hypothesis in the beam and is lost if the match fails.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.trie import NO_NODE, ROOT, SEPARATOR, Trie, build_trie, child
from asr.support.errors import InputError, shortlist
from asr.support.files import read_text
from asr.support.log import log
from asr.support.native.jit import inlined, serial
from asr.text import WORDSEP
from asr.text.fitting import TextFitter
from asr.text.scripts import is_spaceless

# The hotwords of each utterance by its id, or under None those of all.
HotwordLists = dict[str | None, list[str]]

_LONGEST_FILE = 2**26  # Characters.
_MOST_LETTERS = 2**22  # In the hotwords of one search.


class Automaton(NamedTuple):
    trie: Trie
    fallbacks: ndarray  # The node of the longest end of each node's string.
    earned: ndarray  # The points for the hotwords that end at a node.
    promised: ndarray


def read_hotwords(path: Path, fitter: TextFitter) -> HotwordLists:
    """A word or phrase a line, or JSON lines with an utterance's `id` and its `hotwords`."""
    numbered = enumerate(read_text(path, _LONGEST_FILE).split("\n"), 1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no hotwords. Write a word or a phrase on each line.")
    if not re.match(r'\s*\{\s*"', lines[0][1]):
        return {None: as_written(((f"line {n}", line) for n, line in lines), fitter, str(path))}
    lists: HotwordLists = {}
    for number, line in lines:
        try:
            row = json.loads(line)
            name, phrases = str(row["id"]), row["hotwords"]
            is_list = isinstance(phrases, list) and all(isinstance(p, str) for p in phrases)
        except (ValueError, LookupError, RecursionError, TypeError):
            is_list = False
        if not is_list:
            raise InputError(
                f'{path}, line {number}: write it as {{"id": "...", "hotwords": ["...", "..."]}}.'
            )
        entries = ((f"line {number}", phrase) for phrase in phrases)
        lists.setdefault(name, []).extend(as_written(entries, fitter, str(path)))
    return lists


def as_written(entries: Iterable[tuple[str, str]], fitter: TextFitter, origin: str) -> list[str]:
    """Phrases, each with its place, as the run's tokens write them."""
    found, faults, changed, entries = [], [], [], list(entries)
    if sum(len(phrase) for _, phrase in entries) > _MOST_LETTERS:
        raise InputError(
            f"{origin}: the hotwords pass the limit of {_MOST_LETTERS:,} characters. Make a "
            "language model of so much text, with asr.lm."
        )
    for place, phrase in entries:
        found.append(written := fitter.written(fitter.fit(phrase)))
        if phrase.strip() and (not written or fitter.lacking(written)):
            lacking = "".join(fitter.lacking(written or phrase))
            faults.append(f"{phrase.strip()!r} ({place}, for {lacking!r})")
        elif not fitter.dropped.isdisjoint(phrase):
            changed.append(f"{phrase.strip()!r} as {written!r}")
    if faults:
        raise InputError(
            f"{origin}: the run's tokens cannot spell {shortlist(faults, 20)}. Write each as the "
            "training texts would, with numbers in words, or remove it."
        )
    if changed:
        log.warning(f"{origin}: the run's tokens lack punctuation, and write {shortlist(changed)}.")
    return list(filter(None, found))


def build_automaton(phrases: Iterable[str], segmented: bool) -> Automaton:
    """A hotword matches whole words. In text that is not `segmented`, it matches anywhere."""
    patterns = sorted({_pattern(phrase, segmented) for phrase in phrases})
    trie, nodes = build_trie(patterns)
    earned, promised = np.zeros((2, len(trie.letters)), np.int32)
    earned[nodes] = [len(pattern) - pattern.count(WORDSEP) for pattern in patterns]
    automaton = Automaton(trie, np.zeros_like(trie.parents), earned, promised)
    _link(automaton)
    return automaton


def _pattern(phrase: str, segmented: bool) -> str:
    """An end in a script without spaces needs no separator beside it, in any run."""
    if not segmented:
        return phrase.replace(" ", "" if any(map(is_spaceless, phrase)) else WORDSEP)
    before, after = ("" if is_spaceless(end) else " " for end in (phrase[:1], phrase[-1:]))
    return f"{before}{phrase}{after}".replace(" ", WORDSEP)


@inlined
def follow(automaton: Automaton, node: int, letter: int) -> int:
    while True:
        found = child(automaton.trie, node, letter)
        if found != NO_NODE or node == ROOT:
            return max(found, ROOT)
        node = automaton.fallbacks[node]


@serial
def _link(automaton: Automaton) -> None:
    trie, fallbacks, earned, promised = automaton
    for node in range(1, len(fallbacks)):
        parent, letter = trie.parents[node], trie.letters[node]
        if parent != ROOT:
            fallbacks[node] = follow(automaton, fallbacks[parent], letter)
        own = 0 if earned[node] else promised[parent] + (letter != SEPARATOR)
        earned[node] += earned[fallbacks[node]]
        promised[node] = max(own, promised[fallbacks[node]])
