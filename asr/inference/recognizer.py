"""A trained run, put to use. It needs the run folder and nothing else."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy import ndarray

from asr.decoding.alignment import best_states
from asr.decoding.beam import BeamSearch
from asr.decoding.decoder import BestPath, Decoder, Labels, UtteranceScores
from asr.decoding.word_times import FramedWord, words_on
from asr.inference.recordings import Recording
from asr.inference.trained import load_system
from asr.inference.window_encoder import WindowEmissions, WindowEncoder
from asr.runs import search, training_text
from asr.runs.trust import open_config
from asr.support.errors import InputError, shortlist
from asr.system.system import System
from asr.text import WORDSEP, Preprocessor, normalise
from asr.text.normalise import lower
from asr.text.scripts import has_words, joins_without_space, units_of
from asr.text.transcripts import Transcript, Word

_LONGEST_WINDOW = 1e9  # Seconds. It stands in for infinity.


class Recognizer:
    def __init__(
        self,
        system: System,
        preprocessor: Preprocessor,
        window_seconds: float,
        decoder: Decoder,
        segmented: bool,
    ) -> None:
        """Unless the training text was `segmented` into words, each character gets its times."""
        self._segmented = segmented
        self._split = str.split if segmented else units_of
        self._system, self._preprocessor, self._decoder = system, preprocessor, decoder
        self._labels = Labels.of(system.criterion, preprocessor.tokens)
        self._encoder = WindowEncoder(system, window_seconds)

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        beam: bool = False,
        overrides: Sequence[str] = (),
        load_last: bool = False,
        window_seconds: float | None = None,
        config: str | None = None,
        trust_code: bool = False,
    ) -> "Recognizer":
        """`beam` searches as the config's `decode` section says, after any `overrides`."""
        folder = Path(run)
        settings = open_config(folder, config, overrides, trust_code)
        system, preprocessor = load_system(folder, settings, best=not load_last)
        system.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        decoder: Decoder = BestPath(system.criterion, preprocessor.words_of)
        if beam:
            words = search.open_vocabulary(settings.decode, folder, preprocessor)
            decoder = BeamSearch(system.criterion, preprocessor.tokens, words, settings.decode)
        saved = training_text.load(folder)
        window_seconds = window_seconds or min(max(1.5 * (saved.longest_seconds or 16), 6), 40)
        segmented = saved.segmented
        if segmented is None:  # The run is from before that was noted.
            segmented = WORDSEP in preprocessor.tokens and has_words([" ".join(saved.counts)])
        return cls(system, preprocessor, min(window_seconds, _LONGEST_WINDOW), decoder, segmented)

    def transcribe(self, recording: Recording, sample_rate: int | None = None) -> Transcript:
        """A file, or samples at `sample_rate`, by default the model's. The result is a `str`."""
        (result,) = self.transcribe_many([recording], sample_rate)
        if isinstance(result, InputError):
            raise result
        return result

    def transcribe_many(
        self, recordings: Iterable[Recording], sample_rate: int | None = None
    ) -> Iterator[Transcript | InputError]:
        """In batches, and in order. An unreadable recording gives its error in its place."""
        words: list[Word] = []
        spaced: list[bool] = []
        lists: list[list[tuple[str, float]]] = []
        for window in self._encoder.encode(recordings, sample_rate, self._decoder):
            if not isinstance(window, WindowEmissions):
                yield window or Transcript(words, lists[0] if len(lists) == 1 else (), spaced)
                words, spaced, lists = [], [], []
                continue
            lists.append(
                [(text, score) for text, score, _ in window.hypotheses if score is not None]
            )
            path, frames = window.hypotheses[0].path, _log_probabilities(window.scores.frames)
            for place, framed in enumerate(words_on(path, frames, self._labels, split=self._split)):
                word = _timed(framed, window.times)
                if window.keep[0] <= (word.start + word.end) / 2 < window.keep[1]:
                    starts_window = bool(words) and place == 0
                    spaced.append(
                        self._has_space(words[-1], word) if starts_window else framed.spaced
                    )
                    words.append(word.after(words[-1]) if words else word)

    def _has_space(self, before: Word, after: Word) -> bool:
        """At a join between two windows, where the model has not said."""
        if self._segmented:
            return True
        can_write_one = WORDSEP in self._preprocessor.tokens
        return can_write_one and not joins_without_space(before.word, after.word)

    def align(self, recording: Recording, text: str, sample_rate: int | None = None) -> Transcript:
        """The words of a known text, normalised as in training, with their times."""
        preprocessor = self._preprocessor
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError("The text holds bytes that are not UTF-8. Convert it with iconv.")
        text = normalise(text, preprocessor.text_config)
        if not self._segmented and WORDSEP in preprocessor.unknown(text):
            text = text.replace(" ", "")  # Such as where its lines ended.
        forms = (text, lower(text, preprocessor.text_config), text.lower(), text.upper())
        text = next((form for form in forms if not preprocessor.unknown(form)), text)
        if unknown := dict.fromkeys(preprocessor.unknown(text)):
            raise InputError(
                f"The text has {shortlist(map(repr, unknown))}, which the run's tokens lack. "
                "Write it as the training texts are, with numbers in words."
            )
        times, scores = self._join(self._encoder.encode([recording], sample_rate, None))
        if not text:
            return Transcript([])
        lattice = self._system.criterion.lattice(preprocessor.encode(preprocessor.spell(text)))
        if not len(times) or (states := best_states(*scores, lattice)) is None:
            raise InputError(
                "The text is too long for the audio, or is not what it says. Check it."
            )
        path = lattice.labels[0, states].tolist()
        found = words_on(path, _log_probabilities(scores.frames), self._labels, states, self._split)
        words = [_timed(framed, times) for framed in found]
        names = self._split(text)
        if len(words) == len(names):  # A lexicon of phones writes them otherwise.
            words = [word._replace(word=name) for word, name in zip(words, names)]
        in_order = itertools.accumulate(words, lambda before, word: word.after(before))
        return Transcript(in_order, spaced=[framed.spaced for framed in found])

    def _join(
        self, stream: Iterable[WindowEmissions | InputError | None]
    ) -> tuple[ndarray, UtteranceScores]:
        """One recording's frames, each from the window that speaks for it."""
        times, frames, transitions = [np.empty((0, 2))], [], None
        for window in stream:
            if isinstance(window, InputError):
                raise window
            if window:
                kept = (window.keep[0] <= window.times[:, 0]) & (
                    window.times[:, 0] < window.keep[1]
                )
                times.append(window.times[kept])
                frames.append(window.scores.frames[kept])
                transitions = window.scores.transitions
        joined = np.concatenate(frames) if frames else np.empty((0, 0))
        return np.concatenate(times), UtteranceScores(joined, transitions)


def _log_probabilities(scores: ndarray) -> ndarray:
    return torch.from_numpy(scores).log_softmax(-1).numpy()


def _timed(word: FramedWord, times: ndarray) -> Word:
    first, last = math.floor(word.start), math.ceil(word.end) - 1
    start = float(np.interp(word.start - first, [0, 1], times[first]))
    end = float(np.interp(word.end - last, [0, 1], times[last]))
    return Word(word.text, round(start, 3), round(end, 3), round(word.confidence, 4))
