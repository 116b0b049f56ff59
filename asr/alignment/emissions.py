"""A model's reading of a whole recording, with the scores of its frames in a temporary file."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy import ndarray

from asr.decoding.hypothesis import Frames, Passage, UtteranceScores
from asr.decoding.paths import Labels
from asr.decoding.words import WordFinder
from asr.support.files import writing
from asr.text import WORDSEP

_ADVICE = "Set TMPDIR to a folder that you can write to."
_UNLIKELY = -20.0  # A log probability.


class RecordingEmissions:
    """The passages end to end. Frames that the route has dropped as invented are absent."""

    def __init__(self, passages: Iterable[Passage], labels: Labels, file: IO[bytes]) -> None:
        self._file, self._classes = file, 0
        self._transitions: ndarray | None = None
        times, paths, starts = [np.empty((0, 2))], [np.empty(0, np.int32)], [np.empty(0, int)]
        find_words, num_frames = WordFinder(labels.tokens), 0
        for passage in _with_gaps(passages, labels):
            by_frame = passage.hypothesis.frames
            assert by_frame
            times.append(passage.times)
            paths.append(by_frame.path.astype(np.int32))
            starts.append(num_frames + find_words(passage.hypothesis)[0][:, 0])
            num_frames += len(passage)
            frames, self._transitions = by_frame.scores
            self._classes = frames.shape[1]
            with writing(Path(tempfile.gettempdir()), _ADVICE, _ADVICE):
                file.write(frames.astype(np.float32).tobytes())
                file.flush()
        self.times = np.concatenate(times)  # [frames, 2]: each frame's start and end, in seconds
        self.path = np.concatenate(paths)  # The model's own best.
        self.letters, self.letter_frames = _letters_on(self.path, labels)
        # The number of the model's own word that each letter belongs to.
        self.letter_words = np.concatenate(starts).searchsorted(self.letter_frames, "right")
        self.letters_a_token = max(len(self.letters), 1) / max(
            len(np.unique(self.letter_frames)), 1
        )

    def __len__(self) -> int:
        return len(self.path)

    def scores(self, frames: ndarray) -> UtteranceScores:
        """Of these frames, which rise."""
        scores, done = np.empty((len(frames), self._classes), np.float32), 0
        for run in np.split(frames, (np.diff(frames) != 1).nonzero()[0] + 1):
            self._file.seek(int(run[0]) * self._classes * 4)
            rows = np.frombuffer(self._file.read(len(run) * self._classes * 4), np.float32)
            scores[done : done + len(run)], done = rows.reshape(len(run), -1), done + len(run)
        return UtteranceScores(scores, self._transitions)


def _with_gaps(passages: Iterable[Passage], labels: Labels) -> Iterator[Passage]:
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
    """What two spellings of one speech agree on: neither case, nor spaces, nor punctuation."""
    return "".join(letter for letter in written.casefold() if letter not in _UNHEARD)


_UNHEARD = frozenset(f"{WORDSEP} .,;:!?\"'“”‘’«»()-–—…、。，！？")


def _letters_on(path: ndarray, labels: Labels) -> tuple[str, ndarray]:
    """The letters that a path writes, and the frame at which it writes each."""
    firsts = np.diff(path, prepend=-1).nonzero()[0]
    parts, repeatable = [], ""
    for label in map(int, path[firsts]):
        written, repeatable = labels.write(label, repeatable)
        parts.append(as_letters(written))
    return "".join(parts), np.repeat(firsts, list(map(len, parts)))
