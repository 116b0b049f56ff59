"""A trained run, put to use. It needs the run folder and nothing else."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy import ndarray

from asr.config import Config
from asr.decoding.alignment import best_states
from asr.decoding.beam import BeamSearch
from asr.decoding.confidence import Calibration, confidences
from asr.decoding.decoder import BestPath, Decoder, Labels, UtteranceScores
from asr.decoding.hotwords import as_written, read_hotwords
from asr.decoding.word_times import FramedWord, words_on
from asr.inference.recordings import Recording
from asr.inference.trained import load_system
from asr.inference.window_encoder import WindowEmissions, WindowEncoder
from asr.runs import training_text
from asr.runs.decoding import calibrations, search, tuned
from asr.runs.trust import open_config
from asr.support.errors import InputError, shortlist
from asr.system.system import System
from asr.text import WORDSEP, Preprocessor, normalise
from asr.text.fitting import TextFitter
from asr.text.normalise import lower
from asr.text.scripts import joins_without_space, units_of
from asr.text.transcripts import Transcript, Word

# Words and phrases, or the path of a file with one on each line.
Hotwords = Iterable[str] | os.PathLike[str] | None

_LONGEST_WINDOW = 1e9  # Seconds. It stands in for infinity.


class Recognizer:
    def __init__(
        self,
        run: Path,
        config: Config,
        system: System,
        preprocessor: Preprocessor,
        beam: bool,
        window_seconds: float | None,
    ) -> None:
        self._saved = saved = training_text.load(run)
        self._run, self._config = run, config
        self._system, self._preprocessor = system, preprocessor
        # Unless the training text was segmented into words, each character gets its times.
        self._segmented = saved.is_segmented(preprocessor)
        self._split = str.split if self._segmented else units_of
        self._labels = Labels.of(system.criterion, preprocessor.tokens)
        window_seconds = window_seconds or min(max(1.5 * (saved.longest_seconds or 16), 6), 40)
        self._encoder = WindowEncoder(system, min(window_seconds, _LONGEST_WINDOW))
        self._decoder = self._beam if beam else BestPath(system.criterion, preprocessor.words_of)
        self._biased: dict[tuple[str, ...], BeamSearch] = {}  # For the latest hotwords.
        self._calibrations: dict[bool, Calibration | None] = {}

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        beam: bool | None = None,
        overrides: Sequence[str] = (),
        load_last: bool = False,
        window_seconds: float | None = None,
        config: str | None = None,
        trust_code: bool = False,
    ) -> "Recognizer":
        """`beam` searches as the run was tuned, else as its config says, after any `overrides`.

        By default there is a beam if the run keeps a tuned search.
        """
        folder = Path(run)
        settings = open_config(folder, config, overrides, trust_code)
        as_tuned = tuned.applied(settings, folder, overrides)
        system, preprocessor = load_system(folder, settings, best=not load_last)
        system.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        beam = bool(as_tuned) if beam is None else beam
        return cls(folder, as_tuned or settings, system, preprocessor, beam, window_seconds)

    def transcribe(
        self, recording: Recording, sample_rate: int | None = None, hotwords: Hotwords = None
    ) -> Transcript:
        """A file, or samples at `sample_rate`, by default the model's. The result is a `str`."""
        (result,) = self.transcribe_many([recording], sample_rate, hotwords)
        if isinstance(result, InputError):
            raise result
        return result

    def transcribe_many(
        self,
        recordings: Iterable[Recording],
        sample_rate: int | None = None,
        hotwords: Hotwords = None,
    ) -> Iterator[Transcript | InputError]:
        """In batches, and in order. An unreadable recording gives its error in its place."""
        decoder = self._decoder_for(hotwords)
        if (beam := isinstance(decoder, BeamSearch)) not in self._calibrations:
            self._calibrations[beam] = calibrations.load(self._run, self._system, beam)
        windows = self._encoder.encode(recordings, sample_rate, decoder)
        return self._transcripts(windows, self._calibrations[beam])

    @functools.cached_property
    def _beam(self) -> BeamSearch:
        config, run, preprocessor = self._config, self._run, self._preprocessor
        lm_path = search.lm_file(config, run, self._saved)
        words = search.open_vocabulary(config, run, self._saved, preprocessor, lm_path)
        criterion = self._system.criterion
        return BeamSearch(criterion, preprocessor.tokens, words, config.decode, self._segmented)

    def _decoder_for(self, hotwords: Hotwords) -> Decoder:
        if isinstance(hotwords, os.PathLike):
            lists = read_hotwords(Path(hotwords), TextFitter(self._preprocessor))
            if None not in lists:
                raise InputError(
                    f"{hotwords} has a list for each utterance, which only asr.evaluate takes. "
                    "Write a word or a phrase on each line."
                )
            return self._beam.with_hotwords(lists)
        if not (phrases := (hotwords,) if isinstance(hotwords, str) else tuple(hotwords or ())):
            return self._decoder
        if not all(isinstance(phrase, str) for phrase in phrases):
            raise InputError("hotwords must be a list of strings, each a word or a phrase.")
        if not (biased := self._biased.get(phrases)):
            entries = ((f"item {place}", phrase) for place, phrase in enumerate(phrases))
            written = as_written(entries, TextFitter(self._preprocessor), "hotwords")
            biased = self._beam.with_hotwords({None: written})
            self._biased = {phrases: biased}
        return biased

    def _transcripts(
        self,
        windows: Iterable[WindowEmissions | InputError | None],
        calibration: Calibration | None,
    ) -> Iterator[Transcript | InputError]:
        words: list[Word] = []
        spaced: list[bool] = []
        lists: list[list[tuple[str, float]]] = []
        for window in windows:
            if not isinstance(window, WindowEmissions):
                yield window or Transcript(words, lists[0] if len(lists) == 1 else (), spaced)
                words, spaced, lists = [], [], []
                continue
            lists.append([(h.text, h.score) for h in window.hypotheses if h.score is not None])
            path, frames = window.hypotheses[0].path, window.scores.log_probabilities()
            found = words_on(path, frames, self._labels, split=self._split)
            timed = _timed(found, window.times, calibration)
            for place, (framed, word) in enumerate(zip(found, timed)):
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
        found = words_on(path, scores.log_probabilities(), self._labels, states, self._split)
        words = list(_timed(found, times))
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


def _timed(
    found: list[FramedWord], times: ndarray, calibration: Calibration | None = None
) -> Iterator[Word]:
    for word, confidence in zip(found, confidences([word.evidence for word in found], calibration)):
        first, last = math.floor(word.start), math.ceil(word.end) - 1
        start = float(np.interp(word.start - first, [0, 1], times[first]))
        end = float(np.interp(word.end - last, [0, 1], times[last]))
        yield Word(word.text, round(start, 3), round(end, 3), round(float(confidence), 4))
