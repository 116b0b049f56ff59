"""A model's reading of a whole recording, with the scores of its frames in a temporary file."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from numpy import ndarray

from asr.decoding.decoder import Labels, UtteranceScores
from asr.inference.window_encoder import WindowEmissions
from asr.support.errors import InputError
from asr.support.files import writing
from asr.text import WORDSEP

_ADVICE = "Set TMPDIR to a folder that you can write to."


class Reading:
    """Each frame comes from the window that speaks for it. Pauses that were cut out have none."""

    def __init__(
        self,
        windows: Iterable[WindowEmissions | InputError | None],
        labels: Labels,
        file: IO[bytes],
    ) -> None:
        self._file, self._classes = file, 0
        self._transitions: ndarray | None = None
        times, paths = [np.empty((0, 2))], [np.empty(0, np.int32)]
        for window in windows:
            if isinstance(window, InputError):
                raise window
            if window:
                starts = window.times[:, 0]
                kept = (window.keep[0] <= starts) & (starts < window.keep[1])
                times.append(window.times[kept])
                paths.append(np.array(window.hypotheses[0].path, np.int32)[kept])
                frames, self._transitions = window.scores
                self._classes = frames.shape[1]
                with writing(Path(tempfile.gettempdir()), _ADVICE, _ADVICE):
                    file.write(frames[kept].astype(np.float32).tobytes())
                    file.flush()
        self.times = np.concatenate(times)  # [frames, 2]: each frame's start and end, in seconds
        self.path = np.concatenate(paths)  # The model's own best.
        self.letters, self.letter_frames = _letters_on(self.path, labels)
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
