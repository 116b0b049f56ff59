"""A trained run, put to use. It needs the run folder and nothing else."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from asr.config import Config
from asr.data.hashing import digest
from asr.decoding.beam import BeamSearch
from asr.decoding.confidence import Calibration
from asr.decoding.decoder import BestPath, Decoder, Labels
from asr.decoding.hotwords import as_written, read_hotwords
from asr.distributed.readiness import check_cards
from asr.inference.aligner import TO_DOUBT_WORDS, TO_KEEP_WORDS, Aligner
from asr.inference.chunk_encoder import ChunkEncoder
from asr.inference.coverage import Alignment, account_for
from asr.inference.cutting.silero import Silero
from asr.inference.reading import Reading
from asr.inference.recordings import Recording
from asr.inference.stream import Stream
from asr.inference.trained import load_system
from asr.inference.window_encoder import WindowEmissions, WindowEncoder
from asr.inference.wording import Wording
from asr.runs import training_text
from asr.runs.decoding import calibrations, search, tuned
from asr.runs.trust import open_config
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.system.system import System
from asr.text import Preprocessor
from asr.text.fitting import TextFitter
from asr.text.known import KnownWord, known_words
from asr.text.transcripts import Transcript, Word

# Words and phrases, or the path of a file with one on each line.
Hotwords = Iterable[str] | os.PathLike[str] | None

_LONGEST_WINDOW = 1e9  # Seconds. It stands in for infinity.
_FEWEST_FOUND = 0.02  # Of a text's words. With fewer, the model does not know this speech.


class Recognizer:
    def __init__(
        self,
        run: Path,
        config: Config,
        system: System,
        preprocessor: Preprocessor,
        beam: bool,
        window_seconds: float | None,
        vad: str | None = None,
    ) -> None:
        self._saved = saved = training_text.load(run)
        self._run, self._config, self._vad = run, config, vad
        self._system, self._preprocessor = system, preprocessor
        self._segmented = saved.is_segmented(preprocessor)
        self._wording = Wording(Labels.of(system.criterion, preprocessor.tokens), self._segmented)
        window_seconds = window_seconds or min(max(1.5 * (saved.longest_seconds or 16), 6), 40)
        if vad not in (None, "silero"):
            raise InputError(f'vad is {vad!r}. Give "silero" or None.')
        detector = Silero() if vad else None
        self._encoder = WindowEncoder(system, min(window_seconds, _LONGEST_WINDOW), detector)
        self._decoder = self._beam if beam else BestPath(system.criterion, preprocessor.words_of)
        self._aligner = Aligner(system.criterion, preprocessor, self._wording.labels)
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
        vad: str | None = None,
    ) -> "Recognizer":
        """`beam` searches as the run was tuned, else as its config says, after any `overrides`.

        By default there is a beam if the run keeps a tuned search. With `vad`, the model hears only
        what that voice activity detector takes for speech.
        """
        folder = Path(run)
        settings = open_config(folder, config, overrides, trust_code)
        as_tuned = tuned.applied(settings, folder, overrides)
        system, preprocessor = load_system(folder, settings, best=not load_last)
        where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if where.type == "cuda":
            check_cards([torch.cuda.current_device() if where.index is None else where.index])
        system.to(where)
        beam = bool(as_tuned) if beam is None else beam
        return cls(folder, as_tuned or settings, system, preprocessor, beam, window_seconds, vad)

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
        windows = self._encoder.encode(recordings, sample_rate, decoder)
        return self._transcripts(windows, self._calibration_for(decoder))

    def stream(
        self,
        sample_rate: int | None = None,
        hotwords: Hotwords = None,
        *,
        chunk_seconds: float | None = None,
        pause_seconds: float = 0.8,
    ) -> Stream:
        """For samples as they come. A pause of `pause_seconds` ends an utterance."""
        rate = self.sample_rate if sample_rate is None else sample_rate
        if not (1000 <= rate <= 10**6 and rate == int(rate)):
            raise InputError(f"sample_rate is {rate}. Give the samples a second, such as 16000.")
        if not 0 < pause_seconds <= _LONGEST_WINDOW:
            raise InputError(f"pause_seconds is {pause_seconds}. Give a number above 0.")
        encoder = ChunkEncoder(self._system, chunk_seconds, int(rate))
        decoder = self._decoder_for(hotwords)
        calibration = self._calibration_for(decoder)
        return Stream(self._system, encoder, decoder, self._wording, calibration, pause_seconds)

    @property
    def sample_rate(self) -> int:
        """The model's own."""
        return self._system.frontend.sample_rate

    def _calibration_for(self, decoder: Decoder) -> Calibration | None:
        if (beam := isinstance(decoder, BeamSearch)) not in self._calibrations:
            self._calibrations[beam] = calibrations.load(self._run, self._system, beam)
        return self._calibrations[beam]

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
            path = window.hypotheses[0].path
            found = self._wording.words(path, window.scores, window.times, calibration)
            for place, (word, has_space) in enumerate(found):
                if window.keep[0] <= (word.start + word.end) / 2 < window.keep[1]:
                    is_join = bool(words) and place == 0
                    spaced.append(
                        self._wording.has_space(words[-1], word) if is_join else has_space
                    )
                    words.append(word.after(words[-1]) if words else word)

    def align(
        self,
        recording: Recording,
        text: str,
        sample_rate: int | None = None,
        *,
        every_word: bool = False,
    ) -> Alignment:
        """The words of a known text, as the run writes them, with their times.

        Words that are not spoken are left out, unless `every_word` is to have a time.
        """
        with self._read(recording, text, sample_rate) as (reading, words):
            if not words:
                return Alignment([])
            if not every_word:
                found = self._aligner.find(reading, words, TO_KEEP_WORDS)
                if sum(map(bool, found.places)) >= _FEWEST_FOUND * len(words):
                    return account_for(reading, words, found)
            forced = self._aligner.force(reading, words)
            if not every_word:
                name = recording if isinstance(recording, str | os.PathLike) else "the recording"
                log.warning(
                    f"The model hears almost none of the text in {name}, so the times are those of "
                    "the least bad fit. Check that the two belong together."
                )
            return account_for(reading, words, forced)

    def find_spoken(self, recording: Recording, text: str) -> Alignment:
        """For `asr.segment`: as `align`, but no word is ever forced."""
        with self._read(recording, text, None) as (reading, words):
            if not words:
                raise InputError("The text has no words. Check it.")
            found = self._aligner.find(reading, words, TO_DOUBT_WORDS)
            return account_for(reading, words, found)

    def fingerprint(self) -> str:
        """For a job that continues: it changes with all that decides the results."""
        is_beam = isinstance(self._decoder, BeamSearch)
        settings = self._config.decode.model_dump() if is_beam else None
        calibration = calibrations.load(self._run, self._system, is_beam, quietly=True)
        weights = calibrations.fingerprint(self._system)
        return digest(weights, settings, calibration, self._encoder.window_seconds, self._vad)

    def call_before_each_batch(self, function: Callable[[float], None]) -> None:
        """For a job, to show that it gets on and to stop. It is told the seconds that are done."""
        self._encoder.before_batch = function

    @contextlib.contextmanager
    def _read(
        self, recording: Recording, text: str, sample_rate: int | None
    ) -> Iterator[tuple[Reading, list[KnownWord]]]:
        preprocessor = self._preprocessor
        words = known_words(text, preprocessor, self._segmented)
        if words and not any(word.is_spellable for word in words):
            unknown = dict.fromkeys(c for word in words for c in preprocessor.unknown(word.text))
            raise InputError(
                f"The text has {shortlist(map(repr, unknown))}, which the run's tokens lack. "
                "Write it as the training texts are, with numbers in words."
            )
        best_path = BestPath(self._system.criterion, preprocessor.words_of)
        with tempfile.TemporaryFile() as file:
            windows = self._encoder.encode([recording], sample_rate, best_path)
            reading = Reading(windows, self._wording.labels, file)
            if words and not len(reading):
                raise InputError(
                    "The recording holds no speech, only silence or steady noise. Check it."
                )
            yield reading, words
