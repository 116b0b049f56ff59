"""Check a window's words against its sound, and choose the pause where it joins the next.

A model trained only on single utterances makes two kinds of mistake. It invents words in
zeros and hiss. And since its input is normalised over the window, it misreads speech that shares
a window with long pauses or with much louder speech.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy import ndarray

from asr.decoding.hypothesis import Passage
from asr.decoding.words import WordFinder
from asr.inference.sound import SILENCE_DB, STEP_SECONDS, Sound
from asr.support.runs import runs_of

# A word in steady sound is kept if the rhythm of the sound within this reach of it, plus the log
# odds of the model's mean confidence in that stretch, comes to this much.
_REACH_SECONDS, _ENOUGH_EVIDENCE = 1.5, 6.0
_EMISSION_LAG_SECONDS = 0.3  # A model may write a word this long before or after its sound.
_SURE = 0.97  # If its words have this mean confidence, a window's pauses have done no harm.
_LONG_PAUSE_SECONDS, _MARGIN_SECONDS, _SHORTEST_PART_SECONDS = 0.8, 0.16, 0.2
_QUIET_DB, _QUIET_SECONDS = 20, 0.5  # Quiet speech is this far below the loudest, this long.
_AUDIBLE_DB, _AUDIBLE_SECONDS = 10, 0.24  # It is also this far above its floor, this long.
_ALIKE_DB = 5  # Levels that are this close count as the same.
_LEAST_PAUSE = 0.01  # Two words that touch still have a boundary between them.

Span = tuple[int, int]


class Review:
    def __init__(self, passage: Passage, sound: Sound, find_words: WordFinder) -> None:
        self.passage, self._sound, self._levels = passage, sound, sound.levels
        self._spans, self._confidences = find_words(passage.hypothesis)
        self._is_invented = np.zeros(len(self._spans), bool)
        self._pauses: list[Span] = []  # The steps of each steady stretch that keeps no word.
        for first, last in sound.steady:
            words = np.flatnonzero(self._words_in(self._frames(first, last, _EMISSION_LAG_SECONDS)))
            self._is_invented[words] = self._evidence(words, first, last) < _ENOUGH_EVIDENCE
            if self._is_invented[words].all():
                self._pauses.append((first, last))
        # These choose between passes. A word that is invented or spans a pause is surely wrong.
        self.confidences = self._confidences * ~self._is_invented
        self._breaks: list[int] = []  # The middle frame of each pause that a word spans.
        for first, last in (self._frames(*pause) for pause in self._pauses):
            if (spans_it := (self._spans[:, 0] <= first) & (self._spans[:, 1] >= last)).any():
                self.confidences[spans_it] = 0
                self._breaks.append((first + last) // 2)

    def _evidence(self, words: ndarray, first: int, last: int) -> ndarray:
        """Score how strongly the sound and the model support each word in these steady steps."""
        if not len(words) or np.median(self._levels[first:last]) < SILENCE_DB:
            return np.zeros(len(words))
        # One word's confidence says little, since a model is now and then sure of an invention.
        confidence = np.clip(float(self._confidences[words].mean()), 1e-6, 1 - 1e-6)
        seconds = self._spans[words] * self.passage.frame_seconds
        seconds += [-_REACH_SECONDS, _REACH_SECONDS]
        steps = (seconds / STEP_SECONDS).round().astype(int).clip(first, last)
        rhythms = [self._sound.rhythm(start, end) for start, end in steps.tolist()]
        return np.add(rhythms, np.log(confidence / (1 - confidence)))

    def is_lively(self) -> ndarray:
        """Mark the steps of the sound that stand out from its floor, and are in no pause."""
        is_lively = self._levels > _floor(self._levels) + _AUDIBLE_DB
        for first, last in self._pauses:
            is_lively[first:last] = False
        return is_lively

    def passages(self, cuts_words: bool = True) -> list[Passage]:
        """Return the passage without its invented words, and cut those that span a pause."""
        passage, start = self.passage, self.passage.first_frame
        if self._pauses == [(0, len(self._levels))]:
            return []
        invented = runs_of(self._is_invented)
        holes = [(self._spans[first, 0], self._spans[last - 1, 1]) for first, last in invented]
        holes += [(frame, frame) for frame in self._breaks if cuts_words]
        parts = _outside(sorted(holes), len(passage))
        return [passage.between(start + first, start + last) for first, last in parts]

    def parts_to_repeat(self, cuts_at_pauses: bool) -> list[Span]:
        """Return the frames of each part that the model should run again by itself, if any."""
        cuts = [(step, step) for step in self._level_changes()]
        if cuts_at_pauses and (cuts or (len(self._spans) and self.confidences.mean() < _SURE)):
            cuts += filter(self._is_long, self._pauses)
        if not cuts:
            return []
        parts = [
            self._frames(*self._with_margins(first, last))
            for first, last in _outside(sorted(cuts), len(self._levels))
            if last - first >= _in_steps(_SHORTEST_PART_SECONDS)
            and not any(start <= first and last <= end for start, end in self._pauses)
        ]
        return [] if parts == [(0, len(self.passage))] else parts

    def _is_long(self, pause: Span) -> bool:
        """Count a pause at either end of the window as long, since it may continue outside."""
        first, last = pause
        is_at_an_end = first == 0 or last == len(self._levels)
        return is_at_an_end or last - first >= _in_steps(_LONG_PAUSE_SECONDS)

    def _with_margins(self, first: int, last: int) -> Span:
        """Widen a part into the pauses at its own background level, which may hide weak sounds.

        A pause of another level was spliced in, and would only shift the normalisation.
        """
        floor, margin = _floor(self._levels[first:last]), _in_steps(_MARGIN_SECONDS)
        widened = [first, last]
        for start, end in self._pauses:
            if abs(np.median(self._levels[start:end]) - floor) < _ALIKE_DB:
                widened[0] -= min(margin, (end - start) // 2) * (end == first)
                widened[1] += min(margin, (end - start) // 2) * (start == last)
        return widened[0], widened[1]

    def _level_changes(self) -> Iterator[int]:
        """Yield the steps at which loud speech changes to quiet speech, or quiet to loud."""
        levels, reach = self._levels, _in_steps(_QUIET_SECONDS)
        for first, last in runs_of(levels < levels.max() - _QUIET_DB):
            if last - first < reach:
                continue
            # The weak ends of the loud words lie inside the run, so each cut is in the next valley.
            costs, inner = self._costs_of_cutting, min(reach, (last - first) // 2)
            start = first + _valley(costs[first : first + inner]) if first else 0
            end = last - _valley(costs[last - inner : last][::-1]) if last < len(levels) else last
            is_audible = levels[start:end] > _floor(levels[first:last]) + _AUDIBLE_DB
            is_more_than_a_breath = is_audible.sum() >= _in_steps(_AUDIBLE_SECONDS)
            if is_more_than_a_breath and self._words_in(self._frames(start, end)).any():
                yield from (start, end)

    @functools.cached_property
    def _costs_of_cutting(self) -> ndarray:
        """Each step's level, raised inside the model's words."""
        costs = self._levels.copy()
        for first, last in (self._spans * self.passage.frame_seconds).tolist():
            costs[_in_steps(first) : _in_steps(last)] += _QUIET_DB
        return costs

    def _words_in(self, frames: Span) -> ndarray:
        return (self._spans[:, 0] >= frames[0]) & (self._spans[:, 1] <= frames[1])

    def _frames(self, first_step: int, last_step: int, inset_seconds: float = 0) -> Span:
        """Convert steps of the sound to frames, less an inset at each end inside the window."""
        length, frame_seconds = len(self.passage), self.passage.frame_seconds
        first = round((first_step * STEP_SECONDS + inset_seconds) / frame_seconds)
        last = round((last_step * STEP_SECONDS - inset_seconds) / frame_seconds)
        return first if first_step else 0, last if last_step < len(self._levels) else length


def mean_confidence(reviews: list[Review]) -> float:
    """Average the confidences of all these reviews' words, or return 0 if there are none."""
    confidences = np.concatenate([[], *(review.confidences for review in reviews)])
    return float(confidences.mean()) if len(confidences) else 0.0


def _in_steps(seconds: float) -> int:
    return round(seconds / STEP_SECONDS)


def _floor(levels: ndarray) -> float:
    """Return the level that a tenth of these steps are below."""
    return float(np.sort(levels)[len(levels) // 10])


def _valley(levels: ndarray) -> int:
    """Return the first step that is about as quiet as the quietest."""
    return int((levels <= levels.min() + _ALIKE_DB).argmax())


def _outside(spans: list[Span], length: int) -> list[Span]:
    """Return the stretches of range(length) between these spans, which are sorted by start."""
    ends = itertools.accumulate((end for _, end in spans), max, initial=0)
    starts = [*(start for start, _ in spans), length]
    return [(int(first), int(last)) for first, last in zip(ends, starts) if first < last]


def join_frame(
    earlier: list[Passage], later: list[Passage], overlap: range, find_words: WordFinder
) -> int:
    """Choose the first frame to take from the later window.

    A long pause is better than a short one. The middle of the overlap is better than its ends,
    where one window lacks context and may have cut a word.
    """
    weights = np.sin(np.pi * (np.arange(len(overlap)) + 0.5) / max(len(overlap), 1))
    for passages in (earlier, later):
        weights *= _pause_probabilities(passages, overlap, find_words)
    if not (pauses := runs_of(weights > 0)):
        return overlap.start + len(overlap) // 2
    first, last = max(pauses, key=lambda pause: weights[pause[0] : pause[1]].sum())
    return overlap.start + round(np.average(np.arange(first, last), weights=weights[first:last]))


def _pause_probabilities(
    passages: Iterable[Passage], overlap: range, find_words: WordFinder
) -> ndarray:
    """Return the probability of a pause before each frame: 0 in a word, 1 outside any passage."""
    probabilities = np.ones(len(overlap))
    for passage in passages:
        frames = np.arange(overlap.start, overlap.stop) - passage.first_frame
        is_covered = (frames >= 0) & (frames < len(passage))
        by_frame = passage.hypothesis.frame_log_probabilities
        pauses = np.ones(len(passage)) if by_frame is None else np.exp(np.nan_to_num(by_frame))
        pauses = pauses.clip(min=_LEAST_PAUSE)
        spans = find_words(passage.hypothesis)[0]
        pauses[spans[:, 0]] = _LEAST_PAUSE
        for first, last in spans.tolist():  # A transducer may start a word in the last one's frame.
            pauses[first + 1 : last] = 0
        probabilities[is_covered] = pauses[frames[is_covered]]
    return probabilities
