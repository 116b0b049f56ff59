"""Keep only what silero-vad's model takes for speech, which leaves out music and other sounds."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray

from asr.data.audio import resample
from asr.inference.cutting.sound import PAUSE, runs_of
from asr.inference.cutting.windows import MARGIN, Window
from asr.support.imports import import_extra

_RATE, _FRAME_SECONDS = 16_000, 0.032
_SURE, _POSSIBLE = 0.5, 0.2  # Speech is a run of frames above the second, with one above the first.
_PEAK = 0.5


class Silero:
    def __init__(self) -> None:
        threads = torch.get_num_threads()  # Importing it sets one for the whole process.
        import_extra("onnxruntime", "vad", "The voice activity detector")
        library = import_extra("silero_vad", "vad", "The voice activity detector")
        torch.set_num_threads(threads)
        self._model = library.load_silero_vad(sequence=True)

    def speech_in(self, window: Window, rate: int) -> Iterator[Window]:
        """Each window is judged at one level, so that quiet speech counts as much as loud."""
        samples = window.samples * np.float32(_PEAK / (abs(window.samples).max() + 1e-12))
        chances = self._model.audio_forward(resample(samples, rate, _RATE))
        for start, end in _spans(chances):
            first = max(round((start - MARGIN / 100) * rate), 0)
            part = window.samples[first : round((end + MARGIN / 100) * rate)]
            yield Window(part, window.start + first / rate, window.keep)


def _spans(chances: ndarray) -> list[list[float]]:
    """In seconds, joined over short pauses."""
    spans: list[list[float]] = []
    for first, last in runs_of(chances > _POSSIBLE):
        if chances[first:last].max() < _SURE:
            continue
        start, end = first * _FRAME_SECONDS, last * _FRAME_SECONDS
        if spans and start - spans[-1][1] < PAUSE / 100:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    return spans
