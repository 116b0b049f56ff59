"""Detect speech with silero-vad's model, which leaves out music and other sounds."""

import threading

import numpy as np
import torch
from numpy import ndarray

from asr.data.audio import resample
from asr.support.imports import import_extra
from asr.support.runs import runs_of

_RATE, _FRAME_SECONDS = 16_000, 0.032
_SURE, _POSSIBLE = 0.5, 0.2  # Speech is a run of frames above the second, with one above the first.
_PEAK = 0.5
_PAUSE_SECONDS, _MARGIN_SECONDS = 0.7, 0.25


class Silero:
    def __init__(self) -> None:
        threads = torch.get_num_threads()  # Importing silero_vad sets the process to one thread.
        import_extra("onnxruntime", "vad", "The voice activity detector")
        library = import_extra("silero_vad", "vad", "The voice activity detector")
        torch.set_num_threads(threads)
        self._model = library.load_silero_vad(sequence=True)
        self._lock = threading.Lock()  # The model keeps a state while it runs.

    def speech_in(self, samples: ndarray, rate: int) -> list[list[float]]:
        """Return each stretch's start and end in seconds, with margins, joined over short pauses.

        The samples are scaled to one peak, so that a quiet recording counts as much as a loud one.
        """
        samples = resample(samples * np.float32(_PEAK / (abs(samples).max() + 1e-12)), rate, _RATE)
        with self._lock:
            probabilities = self._model.audio_forward(samples)
        spans: list[list[float]] = []
        for first, last in runs_of(probabilities > _POSSIBLE):
            if probabilities[first:last].max() < _SURE:
                continue
            start, end = first * _FRAME_SECONDS, last * _FRAME_SECONDS
            if spans and start - spans[-1][1] < _PAUSE_SECONDS:
                spans[-1][1] = end
            else:
                spans.append([start, end])
        return [[max(start - _MARGIN_SECONDS, 0), end + _MARGIN_SECONDS] for start, end in spans]
