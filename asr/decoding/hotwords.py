"""Match the words and phrases to favour with an automaton of letters (Aho and Corasick, 1975).

A text earns a point for each letter of each hotword in it. A partial match has pending points,
which keep the hypothesis in the beam and are lost if the match fails.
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

# This maps an utterance's id to its hotwords, or None to the hotwords of all utterances.
HotwordLists = dict[str | None, list[str]]

_MAX_FILE_CHARACTERS = 2**26
_MAX_LETTERS = 2**22  # This limits all the hotwords of one search together.


class Automaton(NamedTuple):
    trie: Trie
    fallbacks: ndarray  # The node of the longest suffix of each node's string.
    earned: ndarray  # The points for the hotwords that end at a node.
    pending: ndarray


def read_hotwords(path: Path, fitter: TextFitter) -> HotwordLists:
    """Read a word or phrase per line, or JSON lines with an utterance's `id` and `hotwords`."""
    numbered = enumerate(read_text(path, _MAX_FILE_CHARACTERS).split("\n"), 1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no hotwords. Write a word or a phrase on each line.")
    if not re.match(r'\s*\{\s*"', lines[0][1]):
        return {None: spell_hotwords(((f"line {n}", line) for n, line in lines), fitter, str(path))}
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
        lists.setdefault(name, []).extend(spell_hotwords(entries, fitter, str(path)))
    return lists


def spell_hotwords(
    entries: Iterable[tuple[str, str]], fitter: TextFitter, origin: str
) -> list[str]:
    """Return the phrases of (location, phrase) pairs as the run's tokens write them."""
    phrases, faults, changed, entries = [], [], [], list(entries)
    if sum(len(phrase) for _, phrase in entries) > _MAX_LETTERS:
        raise InputError(
            f"{origin}: the hotwords pass the limit of {_MAX_LETTERS:,} characters. Make a "
            "language model of so much text, with asr.lm."
        )
    for location, phrase in entries:
        phrases.append(written := fitter.written(fitter.fit(phrase)))
        if phrase.strip() and (not written or fitter.lacking(written)):
            lacking = "".join(fitter.lacking(written or phrase))
            faults.append(f"{phrase.strip()!r} ({location}, for {lacking!r})")
        elif not fitter.dropped.isdisjoint(phrase):
            changed.append(f"{phrase.strip()!r} as {written!r}")
    if faults:
        raise InputError(
            f"{origin}: the run's tokens cannot spell {shortlist(faults, 20)}. Write each as the "
            "training texts would, with numbers in words, or remove it."
        )
    if changed:
        log.warning(f"{origin}: the run's tokens lack punctuation, and write {shortlist(changed)}.")
    return list(filter(None, phrases))


def build_automaton(phrases: Iterable[str], segmented: bool, marks: str = "") -> Automaton:
    """Build an automaton that matches whole words, or anywhere if the text is not `segmented`.

    A whole word may be followed by one of the `marks`, which earns nothing.
    """
    exact = {_pattern(phrase, segmented) for phrase in phrases}
    points = {pattern: len(pattern) - pattern.count(WORDSEP) for pattern in exact}
    words = [pattern for pattern in exact if pattern.endswith(WORDSEP)]
    points = {f"{w[:-1]}{mark}{WORDSEP}": points[w] for w in words for mark in marks} | points
    patterns = sorted(points)
    trie, nodes = build_trie(patterns)
    earned, pending = np.zeros((2, len(trie.letters)), np.int32)
    earned[nodes] = [points[pattern] for pattern in patterns]
    automaton = Automaton(trie, np.zeros_like(trie.parents), earned, pending)
    _link(automaton)
    return automaton


def _pattern(phrase: str, segmented: bool) -> str:
    """Put separators around a phrase, except at an end in a script without spaces, in any run."""
    if not segmented:
        return phrase.replace(" ", "" if any(map(is_spaceless, phrase)) else WORDSEP)
    before, after = ("" if is_spaceless(end) else " " for end in (phrase[:1], phrase[-1:]))
    return f"{before}{phrase}{after}".replace(" ", WORDSEP)


@inlined
def follow(automaton: Automaton, node: int, letter: int) -> int:
    while True:
        next_node = child(automaton.trie, node, letter)
        if next_node != NO_NODE or node == ROOT:
            return max(next_node, ROOT)
        node = automaton.fallbacks[node]


@serial
def _link(automaton: Automaton) -> None:
    trie, fallbacks, earned, pending = automaton
    for node in range(1, len(fallbacks)):
        parent, letter = trie.parents[node], trie.letters[node]
        if parent != ROOT:
            fallbacks[node] = follow(automaton, fallbacks[parent], letter)
        partial = 0 if earned[node] else pending[parent] + (letter != SEPARATOR)
        earned[node] += earned[fallbacks[node]]
        pending[node] = max(partial, pending[fallbacks[node]])
