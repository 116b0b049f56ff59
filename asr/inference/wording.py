"""Turn a run's paths into words with their times, confidences and spaces."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy import ndarray

from asr.decoding.confidence import Calibration, confidences
from asr.decoding.decoder import Labels, UtteranceScores
from asr.decoding.word_times import words_on
from asr.text import WORDSEP
from asr.text.scripts import joins_without_space, units_of
from asr.text.transcripts import Word


class Wording:
    """Unless the training text was `segmented` into words, each character gets its times."""

    def __init__(self, labels: Labels, segmented: bool) -> None:
        self.labels, self.segmented = labels, segmented
        self.split = str.split if segmented else units_of

    def words(
        self,
        path: Sequence[int],
        scores: UtteranceScores,
        times: ndarray,
        calibration: Calibration | None = None,
    ) -> Iterator[tuple[Word, bool]]:
        """Each word, and whether a space comes before it. `times` are as `frame_times` gives."""
        found = words_on(path, scores.log_probabilities(), self.labels, self.split)
        for word, chance in zip(found, confidences([word.evidence for word in found], calibration)):
            start, end = seconds_at(word.start, word.end, times)
            yield Word(word.text, start, end, round(float(chance), 4)), word.spaced

    def has_space(self, before: Word, after: Word) -> bool:
        """At a join between two windows or utterances, where the model has not said."""
        if self.segmented:
            return True
        can_write_one = WORDSEP in self.labels.tokens
        return can_write_one and not joins_without_space(before.word, after.word)


def seconds_at(start: float, end: float, times: ndarray) -> tuple[float, float]:
    """The times of a span of frames, which need not be whole."""
    first, last = math.floor(start), math.ceil(end) - 1
    begins = float(np.interp(start - first, [0, 1], times[first]))
    return round(begins, 3), round(float(np.interp(end - last, [0, 1], times[last])), 3)


def frame_times(start: float, num_frames: int, frame_seconds: float, end: float) -> ndarray:
    """[frames, 2]: each frame's start and end, none beyond `end`."""
    edges = (start + np.arange(num_frames + 1) * frame_seconds).clip(max=end)
    return np.column_stack([edges[:-1], edges[1:]])
