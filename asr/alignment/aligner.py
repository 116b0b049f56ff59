"""Find the words of a known text in a recording of any length, where either may have more.

Anchors cut both into pieces of about half a minute, and each piece is searched with gaps allowed.
"""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.alignment.anchors import find_anchors
from asr.alignment.emissions import RecordingEmissions, as_letters
from asr.alignment.gaps import MOST_REGRET, GapCosts, SpelledLattice, states_with_gaps
from asr.alignment.known_text import KnownWord, known_words
from asr.criteria import Criterion
from asr.criteria.lattice import NONE, best_states
from asr.decoding.hypothesis import Hypothesis, UtteranceScores, seconds_at
from asr.decoding.paths import Labels
from asr.decoding.words import Letter, letters_of
from asr.support.errors import InputError
from asr.tasks.frames import frame_task
from asr.tasks.task import Task
from asr.text import WORDSEP, Preprocessor

# Costs are in nats. A token that is heard in a gap, and one of the text that is passed over, each
# times the root of its letters: a longer piece must not be cheaper to ignore than to account for.
_HEARD_TOKEN, _SKIPPED_TOKEN = 1.6, 1.4
# Each end of a gap. One who wants each word's time would rather have a doubtful word than lose it,
# and one who wants to train on the words would not.
TO_KEEP_WORDS, TO_DOUBT_WORDS = 10.0, 1.0
_INSIDE_SENTENCE, _NO_PAUSE = 2.0, 3.0  # An end costs this much more there.
_PAUSE_SECONDS = 0.25

_PIECE_SECONDS, _PIECE_LETTERS, _CONTEXT_WORDS = 30, 500, 3
# Of all that lies between two anchors, this much at each end is searched.
_END_SECONDS, _END_LETTERS = 90, 1500


class Place(NamedTuple):
    """Where a word was found."""

    start: float  # Seconds.
    end: float
    confidence: float  # The probability of its least certain token.


class Found(NamedTuple):
    places: list[Place | None]  # For each word.
    regrets: ndarray  # For each frame, in nats; NaN where the text does not account for it.


class _Cut(NamedTuple):
    frame: int
    word: int


class Aligner:
    def __init__(self, criterion: Criterion, tokenizer: Preprocessor, labels: Labels) -> None:
        self._criterion, self._tokenizer, self.labels = criterion, tokenizer, labels

    @classmethod
    def of(cls, task: Task) -> "Aligner":
        """Make a task's aligner, which computes on the host."""
        task = frame_task(task, "Aligning a text")
        return cls(copy.deepcopy(task.criterion).cpu(), task.tokenizer, task.labels)

    def force(self, reading: RecordingEmissions, words: Sequence[KnownWord]) -> Found:
        """Place every spellable word, whatever is said."""
        numbers = [number for number, word in enumerate(words) if word.is_spellable]
        spelling, spans = self._spell([words[number] for number in numbers])
        frames = np.arange(len(reading))
        scores = reading.scores(frames)
        if (states := best_states(*scores, spelling.lattice)) is None:
            raise InputError(
                "The text is too long for the audio, or is not what it says. Check it."
            )
        own = self._read_off(reading, frames, scores, spelling, spans, np.array(states))
        places = dict(zip(numbers, own.places))
        return Found([places.get(number) for number in range(len(words))], own.regrets)

    def find(
        self, reading: RecordingEmissions, words: Sequence[KnownWord], edge_cost: float
    ) -> Found:
        written = functools.cache(self._written)
        letters = [as_letters(written(word.text)) if word.is_spellable else "" for word in words]
        sizes = np.array(list(map(len, letters)), int)
        found = Found([None] * len(words), np.full(len(reading), np.nan, np.float32))
        for before, first, last, after in _pieces(reading, "".join(letters), sizes):
            frames = before.frame + _near_the_ends(
                np.diff(reading.times[before.frame : after.frame])[:, 0], _END_SECONDS
            )
            numbers = before.word + _near_the_ends(sizes[before.word : after.word], _END_LETTERS)
            if not sizes[numbers].any():
                continue
            searched = [words[number] for number in numbers]
            own = self._search(reading, frames, searched, sizes[numbers], edge_cost)
            for number, place in zip(numbers, own.places):
                if first.word <= number < last.word:
                    found.places[number] = place
            is_own = (first.frame <= frames) & (frames < last.frame)
            found.regrets[frames[is_own]] = own.regrets[is_own]
        return found

    def loss_regret(self, target: Tensor, hypothesis: Hypothesis) -> float:
        """Return the target's loss less the loss of the model's own hypothesis."""
        assert hypothesis.frames and hypothesis.frames.emissions is not None
        tokens, emissions = hypothesis.tokens.tolist(), hypothesis.frames.emissions
        criterion, tokenizer = self._criterion, self._tokenizer
        reading = torch.tensor(tokens)
        if tokenizer.grapheme_targets:
            reading = tokenizer.indices_of(list("".join(tokenizer.tokens[t] for t in tokens)))
        labels = [criterion.pack(row.long()) for row in (target, reading)]
        twice = torch.from_numpy(np.stack([emissions] * 2))
        lengths = torch.tensor([len(emissions)] * 2)
        given, best = criterion.loss(twice, labels, lengths).tolist()
        # With garbage, a best path need not be one that its own tokens allow.
        return max(given - best, 0) if math.isfinite(best) else given

    def aligned_regret(self, reference: str, reading: RecordingEmissions) -> float:
        """Return the regret of a recording of several windows, whose loss would not fit in memory.

        It is the regret along the text's alignment, with the most that a token can have for each
        token that only the text or only the speech has.
        """
        words = known_words(reference, self._tokenizer)
        regret, unmatched = 0.0, len(reference) + len(reading.letters)
        if words and len(reading):
            places, regrets = self.find(reading, words, TO_KEEP_WORDS)
            unmatched = sum(len(word.text) for word, place in zip(words, places) if not place)
            unmatched += int(np.isnan(regrets[reading.letter_frames]).sum())
            regret = float(np.nansum(regrets))
        return regret + MOST_REGRET * unmatched / reading.letters_a_token

    def _search(
        self,
        reading: RecordingEmissions,
        frames: ndarray,
        words: list[KnownWord],
        sizes: ndarray,
        edge_cost: float,
    ) -> Found:
        spelled = np.flatnonzero([word.is_spellable for word in words])
        spelling, spans = self._spell([words[number] for number in spelled])
        # A word that cannot be spelled is said in a gap, which is then free.
        is_free = np.diff(spelled, prepend=-1, append=len(words)) > 1
        is_inside = np.array([False, *(not words[number].ends_sentence for number in spelled)])
        is_inside[-1] = False
        heard = reading.letter_frames.searchsorted([frames, frames + 1])
        # A transducer spells in letters and writes in pieces, so the model's own pace bounds this.
        letters, pace = sizes[spelled].clip(1), reading.letters_a_token
        units = [len(self._tokenizer.spell(words[number].text)) for number in spelled]
        tokens = np.minimum(units, np.ceil(letters / pace))
        costs = GapCosts(
            frames=_HEARD_TOKEN * np.sqrt(heard[1] - heard[0]),
            switches=_NO_PAUSE * ~_in_a_pause(reading, heard[0]),
            edges=np.where(is_free, 0, edge_cost + _INSIDE_SENTENCE * is_inside),
            words=_SKIPPED_TOKEN * np.sqrt(letters * tokens),
        )
        scores = reading.scores(frames)
        states = states_with_gaps(scores, reading.path[frames], spelling, spans, costs)
        own = self._read_off(reading, frames, scores, spelling, spans, states)
        places = dict(zip(spelled.tolist(), own.places))
        return Found([places.get(number) for number in range(len(words))], own.regrets)

    def _written(self, word: str) -> str:
        return "".join(self._tokenizer.spell(word)).strip(WORDSEP)

    def _spell(self, words: list[KnownWord]) -> tuple[SpelledLattice, ndarray]:
        """With [words, 2]: where each word's letters start and end in the spelling."""
        tokenizer = self._tokenizer
        text = "".join(" " * word.spaced + word.text for word in words).lstrip()
        units = [unit for unit in tokenizer.spell(text) if unit in tokenizer.producible]
        written, spans, end = "".join(units), [], 0
        for word in words:
            own = self._written(word.text)
            start = max(written.find(own, end), end)
            spans.append((start, end := min(start + len(own), len(written))))
        lattice = self._criterion.lattice(tokenizer.indices_of(units))
        return SpelledLattice.of(lattice, self.labels), np.array(spans)

    def _read_off(
        self,
        reading: RecordingEmissions,
        frames: ndarray,
        scores: UtteranceScores,
        spelling: SpelledLattice,
        spans: ndarray,
        states: ndarray,
    ) -> Found:
        """The places and regrets of a path of states."""
        path, rows = spelling.lattice.labels[0, states], np.arange(len(frames))
        regrets = scores.frames[rows, reading.path[frames]] - scores.frames[rows, path]
        regrets = np.where(states == NONE, np.nan, regrets.clip(max=MOST_REGRET))
        log_probabilities, times = scores.log_probabilities()[rows, path], reading.times[frames]
        letters: dict[int, tuple[int, Letter]] = {}  # By their place, with their run's first frame.
        for run in np.split(rows, np.diff(states == NONE).nonzero()[0] + 1):
            if states[run[0]] != NONE:
                tokens = self.labels.hypothesis(path[run], log_probabilities[run], states[run])
                on_run = letters_of(tokens, self.labels.tokens)
                first = int(spelling.before[states[run[0]]])
                letters |= enumerate(zip(itertools.repeat(int(run[0])), on_run), first)

        def place_of(start: int, end: int) -> Place | None:
            if start == end or start not in letters or end - 1 not in letters:
                return None
            (offset, first), (_, last) = letters[start], letters[end - 1]
            # A token that also holds the separator belongs to the word whole.
            is_first = start - 1 not in letters or letters[start - 1][1].text == WORDSEP
            is_last = end not in letters or letters[end][1].text == WORDSEP
            begins = offset + (first.token_frames[0] if is_first else first.start)
            ends = offset + (last.token_frames[1] if is_last else last.end)
            weakest = min(letters[at][1].log_probability for at in range(start, end))
            return Place(*seconds_at(begins, ends, times), round(float(np.exp(weakest)), 4))

        return Found([place_of(start, end) for start, end in spans.tolist()], regrets)


def _pieces(
    reading: RecordingEmissions, text: str, sizes: ndarray
) -> Iterator[tuple[_Cut, _Cut, _Cut, _Cut]]:
    """Each piece lies between the middle two cuts, and is searched between the outer two."""
    anchors, word_starts = find_anchors(reading.letters, text), sizes.cumsum() - sizes
    anchors = anchors[np.isin(anchors[:, 1], word_starts)]
    frames = reading.letter_frames[anchors[:, 0]].tolist()
    cuts = [_Cut(0, 0)]
    for cut in map(_Cut, frames, (word_starts.searchsorted(anchors[:, 1], "right") - 1).tolist()):
        if cut.frame > cuts[-1].frame and cut.word >= cuts[-1].word + _CONTEXT_WORDS:
            cuts.append(cut)
    cuts.append(_Cut(len(reading), len(sizes)))
    seconds = [reading.times[min(cut.frame, len(reading) - 1), 0] for cut in cuts]
    letters = np.r_[word_starts, len(text)][[cut.word for cut in cuts]]

    def are_near(first: int, last: int) -> bool:
        if first < 0 or last == len(cuts):
            return False
        is_short = letters[last] - letters[first] <= _PIECE_LETTERS
        return is_short and seconds[last] - seconds[first] <= _PIECE_SECONDS

    first = 0
    for last in range(1, len(cuts)):
        if not are_near(first, last + 1):
            before = first - 1 if are_near(first - 1, first) else first
            after = last + 1 if are_near(last, last + 1) else last
            yield cuts[before], cuts[first], cuts[last], cuts[after]
            first = last


def _near_the_ends(sizes: ndarray, limit: float) -> ndarray:
    """The places of the items that lie within `limit` of the first or the last."""
    ends = sizes.cumsum()
    return np.flatnonzero((ends - sizes < limit) | (sizes.sum() - ends < limit))


def _in_a_pause(reading: RecordingEmissions, following: ndarray) -> ndarray:
    """Whether there is one before each of these heard letters."""
    starts = reading.times[reading.letter_frames[max(following[0] - 1, 0) : following[-1] + 1], 0]
    starts = np.r_[[] if following[0] else [-np.inf], starts, np.inf]
    return np.diff(starts)[following - following[0]] >= _PAUSE_SECONDS
