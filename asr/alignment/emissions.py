"""Collect a whole recording's best path and letters, with its scores in a temporary file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO

import numpy as np
from numpy import ndarray

from asr.decoding.hypothesis import Frames, Passage, UtteranceScores
from asr.decoding.paths import Labels
from asr.decoding.words import WordFinder
from asr.support.files import writing_temporary_file
from asr.support.runs import run_starts
from asr.text import WORDSEP

_UNLIKELY = -20.0  # A log probability.
_NOT_LETTERS = frozenset(f"{WORDSEP} .,;:!?\"'“”‘’«»()-–—…、。，！？")


class RecordingEmissions:
    """Joins passages end to end. Frames that the route has dropped as invented are absent."""

    def __init__(self, passages: Iterable[Passage], labels: Labels, file: IO[bytes]) -> None:
        self._file, self._classes = file, 0
        self._transitions: ndarray | None = None
        times, paths, starts = [np.empty((0, 2))], [np.empty(0, np.int32)], [np.empty(0, int)]
        find_words, num_frames = WordFinder(labels.tokens), 0
        for passage in _with_separators(passages, labels):
            by_frame = passage.hypothesis.frames
            assert by_frame
            times.append(passage.times)
            paths.append(by_frame.path.astype(np.int32))
            starts.append(num_frames + find_words(passage.hypothesis)[0][:, 0])
            num_frames += len(passage)
            frames, self._transitions = by_frame.scores
            self._classes = frames.shape[1]
            with writing_temporary_file():
                file.write(frames.astype(np.float32).tobytes())
                file.flush()
        self.times = np.concatenate(times)  # [frames, 2]: each frame's start and end, in seconds
        self.path = np.concatenate(paths)  # The model's best path.
        by_run = [as_letters(text) for text in labels.texts_of_runs(self.path.tolist())]
        self.letters = "".join(by_run)
        self.letter_frames = run_starts(self.path).repeat(list(map(len, by_run)))
        # The number of the model's own word that each letter belongs to.
        self.letter_words = np.concatenate(starts).searchsorted(self.letter_frames, "right")
        self.letters_per_token = len(self.letters) / sum(map(bool, by_run)) if self.letters else 1.0

    def __len__(self) -> int:
        return len(self.path)

    def scores(self, frames: ndarray) -> UtteranceScores:
        """Read the scores of these frames, which must be in rising order."""
        scores = np.empty((len(frames), self._classes), np.float32)
        jumps = np.flatnonzero(np.diff(frames) != 1) + 1
        for run, rows in zip(np.split(frames, jumps), np.split(scores, jumps)):
            self._file.seek(int(run[0]) * rows[0].nbytes)
            rows[:] = np.frombuffer(self._file.read(rows.nbytes), np.float32).reshape(rows.shape)
        return UtteranceScores(scores, self._transitions)


def _with_separators(passages: Iterable[Passage], labels: Labels) -> Iterator[Passage]:
    """Put a frame of no length between passages, on which a word separator costs nothing.

    The model need not have written one there, and the text has one.
    """
    free = [] if labels.silent is None else [labels.silent]
    free += [labels.num_replabels + n for n, token in enumerate(labels.tokens) if token == WORDSEP]
    for number, passage in enumerate(passages):
        if number and free and (by_frame := passage.hypothesis.frames):
            frame, path = np.full_like(by_frame.scores.frames[:1], _UNLIKELY), np.array(free[:1])
            frame[0, free] = 0
            frames = Frames(path, by_frame.scores._replace(frames=frame))
            gap = replace(labels.hypothesis(path, np.zeros(1)), frames=frames)
            yield replace(passage, hypothesis=gap, num_frames=1, end_seconds=passage.times[0, 0])
        yield passage


def as_letters(written: str) -> str:
    """Drop case, spaces and punctuation, on which two transcripts of one speech may differ."""
    return "".join(letter for letter in written.casefold() if letter not in _NOT_LETTERS)
