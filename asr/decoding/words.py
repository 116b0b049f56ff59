"""Turn hypotheses of tokens into words, with their times, confidences and spaces."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.confidence import Calibration, Evidence, confidences
from asr.decoding.hypothesis import Hypothesis, Passage, seconds_at
from asr.support.runs import run_starts
from asr.text import WORDSEP
from asr.text.normalise import FIRST_BYTE, written_words
from asr.text.scripts import is_spaceless, needs_space, units_of
from asr.text.transcripts import Language, Transcript, Word, join_words, most_common

_FIRST_BYTE = chr(FIRST_BYTE)
_CONTEXT_WORDS = 40  # Enough to show whether the model cuts a script without spaces into words.


class Letter(NamedTuple):
    text: str
    start: float  # In frames. The letters of one token share its frames evenly.
    end: float
    log_probability: float  # The log probability of the letter's token.
    token_frames: tuple[int, int]


class FramedWord(NamedTuple):
    text: str
    start: float  # In frames.
    end: float
    evidence: Evidence
    spaced: bool  # True if a space comes before the word.


class WordTimer:
    def __init__(self, tokens: Sequence[str], calibration: Calibration | None = None) -> None:
        self._tokens, self._calibration = tokens, calibration

    def transcript(
        self,
        passages: Iterable[Passage],
        before: Transcript | None = None,
        evidence: list[Evidence] | None = None,
        on_words: Callable[[Transcript], object] | None = None,
    ) -> Transcript:
        """Return the transcript of these passages, which may continue the one `before`.

        Each word's evidence is appended to `evidence`, if that is given. `on_words` is called with
        the words of each passage that has any.
        """
        words = before.words[-_CONTEXT_WORDS:] if before else []
        spaced = before.spaced[-_CONTEXT_WORDS:] if before else []
        num_before, nbest, count = len(words), [], 0
        languages, told = list[Language](), None
        for passage in passages:
            framed = words_of(passage.hypothesis, self._tokens)
            rows, times, first = [word.evidence for word in framed], passage.times, len(words)
            for word, score in zip(framed, confidences(rows, self._calibration).tolist()):
                timed = Word(word.text, *seconds_at(word.start, word.end, times), round(score, 4))
                words.append(timed.after(words[-1]) if words else timed)
                spaced.append(word.spaced)
            if framed and first:
                spaced[first] = _has_space_at(first, words, spaced)
            if framed and on_words:
                on_words(Transcript(words[first:], (), spaced[first:]))
            if evidence is not None:
                evidence += rows
            nbest, count = list(passage.hypothesis.nbest), count + 1
            if writing := passage.hypothesis.writing:
                told = writing.language
                languages += [told] * len(framed)
        transcript = Transcript(
            words[num_before:], nbest if count == 1 else (), spaced[num_before:]
        )
        transcript.languages, transcript.language = languages, most_common(languages) or told
        return transcript


class WordFinder:
    """Finds the frames of a hypothesis's words with array operations, without spelling them."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self._has_letters = np.array([bool(token.strip(WORDSEP)) for token in tokens])
        self._breaks_before = np.array([_is_break(token[:1]) for token in tokens])
        self._breaks_after = np.array([_is_break(token[-1:]) for token in tokens])

    def __call__(self, hypothesis: Hypothesis) -> tuple[ndarray, ndarray]:
        """Return the words' spans of frames [words, 2], and their weakest tokens' probabilities."""
        tokens = hypothesis.tokens
        spelled = np.flatnonzero(self._has_letters[tokens])
        breaks = np.cumsum(self._breaks_before[tokens] | np.roll(self._breaks_after[tokens], 1))
        firsts = run_starts(breaks[spelled])
        lasts = np.r_[firsts, len(spelled)][1:] - 1
        starts, ends = hypothesis.starts[spelled[firsts]], hypothesis.ends[spelled[lasts]]
        weakest = np.minimum.reduceat(hypothesis.log_probabilities[spelled], firsts)
        return np.column_stack([starts, ends]), np.exp(weakest)


def words_of(hypothesis: Hypothesis, tokens: Sequence[str]) -> list[FramedWord]:
    """Spell a hypothesis's words. Without spaces, each character with its marks is a word."""
    units = list(_units(letters_of(hypothesis, tokens)))
    by_frame = hypothesis.frame_log_probabilities
    on_path = [] if by_frame is None else by_frame.tolist()
    ends = [0, *(letters[-1].token_frames[1] for letters, _, _ in units)]
    starts = [*(letters[0].token_frames[0] for letters, _, _ in units), len(on_path)]
    words = []
    for number, (letters, is_first, is_last) in enumerate(units):
        first, last = starts[number], ends[number + 1]
        scores = [letter.log_probability for letter in letters]
        around = on_path[min(ends[number], first) : max(starts[number + 1], last)] or scores
        evidence = Evidence(
            min(scores), sum(scores) / len(letters), min(around), len(letters), last - first
        )
        start, end = first if is_first else letters[0].start, last if is_last else letters[-1].end
        text = "".join(letter.text for letter in letters)
        words.append(FramedWord(text, start, end, evidence, spaced=is_first))
    return words


def letters_of(hypothesis: Hypothesis, tokens: Sequence[str]) -> Iterator[Letter]:
    """Yield the letters that the tokens write. Tokens for bytes write them together."""
    letters = _code_points_of(hypothesis, tokens)
    for are_bytes, group in itertools.groupby(letters, lambda letter: letter.text >= _FIRST_BYTE):
        if not are_bytes:
            yield from group
            continue
        parts = list(group)
        first, last, score = parts[0], parts[-1], min(part.log_probability for part in parts)
        frames = first.token_frames[0], last.token_frames[1]
        for text in written_words("".join(part.text for part in parts)).replace(" ", WORDSEP):
            yield Letter(text, first.start, last.end, score, frames)


def _code_points_of(hypothesis: Hypothesis, tokens: Sequence[str]) -> Iterator[Letter]:
    columns = hypothesis.tokens, hypothesis.starts, hypothesis.ends, hypothesis.log_probabilities
    for token, first, last, score in zip(*(column.tolist() for column in columns)):
        for number, letter in enumerate(written := tokens[token]):
            start = first + (last - first) * number / len(written)
            end = first + (last - first) * (number + 1) / len(written)
            yield Letter(letter, start, end, score, (first, last))


def _units(letters: Iterator[Letter]) -> Iterator[tuple[list[Letter], bool, bool]]:
    """Yield each unit's letters, and whether the unit starts and whether it ends its word."""
    for is_separator, group in itertools.groupby(letters, lambda letter: letter.text == WORDSEP):
        word, done = [] if is_separator else list(group), 0
        for unit in units_of("".join(letter.text for letter in word)):
            yield word[done : done + len(unit)], not done, done + len(unit) == len(word)
            done += len(unit)


def _has_space_at(join: int, words: Sequence[Word], spaced: Sequence[bool]) -> bool:
    """Decide whether a space comes before the word at which two passages join."""
    sides = slice(max(join - _CONTEXT_WORDS, 0), join), slice(join, join + _CONTEXT_WORDS)
    return needs_space(*(join_words(words[side], spaced[side]) for side in sides))


def _is_break(character: str) -> bool:
    return character == WORDSEP or is_spaceless(character)
