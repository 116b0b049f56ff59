"""A trained run, put to use. It needs the run folder and nothing else."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import cast

import torch

from asr.config import Config
from asr.config.load import Overrides, as_overrides
from asr.data.audio.resampling import HIGHEST_RATE, LOWEST_RATE
from asr.data.batching.shapes import window_seconds_for
from asr.data.hashing import digest
from asr.decoding.beam import BeamSearch
from asr.decoding.decoder import Labels
from asr.decoding.hotwords import as_written, read_hotwords
from asr.distributed.device import reader_threads
from asr.distributed.readiness import check_cards
from asr.inference.alignment.aligner import TO_DOUBT_WORDS, TO_KEEP_WORDS, Aligner
from asr.inference.alignment.coverage import Alignment, account_for
from asr.inference.alignment.reading import Reading
from asr.inference.chunk_encoder import ChunkEncoder
from asr.inference.cutting.silero import Silero
from asr.inference.passage import Passage
from asr.inference.recordings import Recording
from asr.inference.route import Decoded, Route
from asr.inference.sources import WindowSource
from asr.inference.stream import Stream
from asr.inference.trained import load_system
from asr.inference.window_encoder import Wanted
from asr.inference.wording import Wording
from asr.runs import training_text
from asr.runs.decoding import calibrations, search, tuned
from asr.runs.trust import open_config
from asr.runs.weights import fingerprint
from asr.support import cli
from asr.support.errors import InputError, shortlist
from asr.support.files import file_checksum
from asr.support.log import log
from asr.support.parallel import available_cores
from asr.system.system import System
from asr.text import Preprocessor
from asr.text.fitting import TextFitter
from asr.text.known import KnownWord, known_words
from asr.text.transcripts import Transcript

# Words and phrases, or the path of a file with one on each line.
Hotwords = Iterable[str] | os.PathLike[str] | None

_SHORTEST_WINDOW, _LONGEST_WINDOW = 1, 1e9  # Seconds. The second stands in for infinity.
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
        self._labels = Labels.of(system.criterion, preprocessor.tokens)
        window_seconds = window_seconds or window_seconds_for(saved.longest_seconds)
        if not window_seconds >= _SHORTEST_WINDOW:
            raise InputError(
                f"window_seconds is {window_seconds}. Give {_SHORTEST_WINDOW} or more."
            )
        if vad not in (None, "silero"):
            raise InputError(f'vad is {vad!r}. Give "silero" or None.')
        window_seconds, detector = min(window_seconds, _LONGEST_WINDOW), Silero() if vad else None
        self._route = Route(system, self._labels, window_seconds, detector)
        self.num_parameters = sum(weight.numel() for weight in system.parameters())
        self.cutter = self._route.cutter
        self._usual_beam = self._beam if beam else None
        self._aligner = Aligner(system.criterion, preprocessor, self._labels)
        self._biased: dict[tuple[str, ...], BeamSearch] = {}  # For the latest hotwords.
        self._wordings: dict[bool, Wording] = {}  # For the best path, and for a beam.
        # A job sets these. `heartbeat` is called before each batch, and may raise to cancel.
        self.num_workers = reader_threads(system.device, available_cores())
        self.heartbeat: Callable[[], None] = lambda: None

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        beam: bool | None = None,
        overrides: Overrides = (),
        load_last: bool = False,
        window_seconds: float | None = None,
        config: str | None = None,
        trust_code: bool = False,
        vad: str | None = None,
        precision: str | None = None,
    ) -> "Recognizer":
        """`beam` searches as the run was tuned, else as its config says, after any `overrides`.

        By default there is a beam if the run keeps a tuned search. With `vad`, the model hears only
        what that voice activity detector takes for speech. `precision` replaces the run's
        `optim.precision`.
        """
        folder = Path(run)
        overrides = [*as_overrides(overrides), *cli.precision_overrides(precision)]
        settings = open_config(folder, config, overrides, trust_code)
        as_tuned = tuned.applied(settings, folder, overrides)
        system, preprocessor = load_system(folder, settings, best=not load_last)
        where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if where.type == "cuda":
            check_cards([torch.cuda.current_device() if where.index is None else where.index])
        system.place_on(where)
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
        recordings: Iterable[Recording] | Recording,
        sample_rate: int | None = None,
        hotwords: Hotwords = None,
    ) -> Iterator[Transcript | InputError]:
        """In batches, and in order. An unreadable recording gives its error in its place."""
        if isinstance(recordings, str | os.PathLike) or getattr(recordings, "ndim", 2) == 1:
            recordings = [cast(Recording, recordings)]
        sources = (self.cutter.source(recording, sample_rate) for recording in recordings)
        outcomes = self.transcribe_sources(sources, hotwords)
        return (outcome if isinstance(outcome, InputError) else outcome[0] for outcome in outcomes)

    def transcribe_sources(
        self, sources: Iterable[WindowSource], hotwords: Hotwords = None
    ) -> Iterator[tuple[Transcript, tuple[float, float]] | InputError]:
        """For sources that `cutter` has made: each transcript, with the seconds that it covers."""
        beam = self._beam_for(hotwords)
        wording, frame_seconds = self._wording_for(beam), self.cutter.grid.frame_seconds

        def outcome(decoded: Decoded) -> tuple[Transcript, tuple[float, float]] | InputError:
            try:
                transcript = wording.transcript(decoded)
            except InputError as error:
                return error
            first, last = decoded.frames
            return transcript, (first * frame_seconds, last * frame_seconds)

        return map(outcome, self._route.run(sources, self.num_workers, beam, None, self.heartbeat))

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
        if not (LOWEST_RATE <= rate <= HIGHEST_RATE and rate == int(rate)):
            raise InputError(f"sample_rate is {rate}. Give the samples a second, such as 16000.")
        if not 0 < pause_seconds <= _LONGEST_WINDOW:
            raise InputError(f"pause_seconds is {pause_seconds}. Give a number above 0.")
        encoder = ChunkEncoder(self._system, chunk_seconds, int(rate))
        beam = self._beam_for(hotwords)
        wording = self._wording_for(beam)
        return Stream(self._system, encoder, beam, wording, pause_seconds)

    @property
    def sample_rate(self) -> int:
        """The model's own."""
        return self._system.frontend.sample_rate

    def _wording_for(self, beam: BeamSearch | None) -> Wording:
        if (is_beam := bool(beam)) not in self._wordings:
            calibration = calibrations.load(self._run, self._system, is_beam)
            self._wordings[is_beam] = Wording(self._labels, calibration)
        return self._wordings[is_beam]

    @functools.cached_property
    def _beam(self) -> BeamSearch:
        config, run, preprocessor = self._config, self._run, self._preprocessor
        lm_path = search.lm_file(config, run, self._saved)
        words = search.open_vocabulary(config, run, self._saved, preprocessor, lm_path)
        criterion, segmented = self._system.criterion, self._saved.is_segmented(preprocessor)
        return BeamSearch(criterion, preprocessor.tokens, words, config.decode, segmented)

    def _beam_for(self, hotwords: Hotwords) -> BeamSearch | None:
        if isinstance(hotwords, os.PathLike):
            lists = read_hotwords(Path(hotwords), TextFitter(self._preprocessor))
            if None not in lists:
                raise InputError(
                    f"{hotwords} has a list for each utterance, which only asr.evaluate takes. "
                    "Write a word or a phrase on each line."
                )
            return self._beam.with_hotwords(lists)
        if not (phrases := (hotwords,) if isinstance(hotwords, str) else tuple(hotwords or ())):
            return self._usual_beam
        if not all(isinstance(phrase, str) for phrase in phrases):
            raise InputError("hotwords must be a list of strings, each a word or a phrase.")
        if not (biased := self._biased.get(phrases)):
            entries = ((f"item {place}", phrase) for place, phrase in enumerate(phrases))
            written = as_written(entries, TextFitter(self._preprocessor), "hotwords")
            biased = self._beam.with_hotwords({None: written})
            self._biased = {phrases: biased}
        return biased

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
            if not len(reading):  # Neither has words.
                return Alignment([])
            if not every_word or not words:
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

    def find_spoken(
        self, recording: Recording, text: str, on_progress: Callable[[float], None]
    ) -> Alignment:
        """As `align`, but no word is ever forced. `on_progress` is told the seconds done."""
        with self._read(recording, text, None, on_progress) as (reading, words):
            if not words:
                raise InputError("The text has no words. Check it.")
            found = self._aligner.find(reading, words, TO_DOUBT_WORDS)
            return account_for(reading, words, found)

    def fingerprint(self) -> str:
        """For a job that continues: a hash of the settings that decide the results."""
        is_beam = bool(self._usual_beam)
        settings = self._config.decode.model_dump() if is_beam else None
        calibration = calibrations.load(self._run, self._system, is_beam, quietly=True)
        weights = calibrations.fingerprint(self._system)
        return digest(weights, settings, calibration, self.cutter.grid.window_seconds, self._vad)

    def inputs(self) -> dict[str, str]:
        """For a job that continues: a hash of each input that `fingerprint` does not cover."""
        is_beam = bool(self._usual_beam)
        lm_path = search.lm_file(self._config, self._run, self._saved) if is_beam else None
        return {
            "weights": fingerprint(self._system.state_dict()),
            "tokens": digest(self._preprocessor.files()["text.json"]),
            "precision settings": self._config.optim.precision,
            "language model files": file_checksum(lm_path) if lm_path else "",
            "known words": digest(self._saved.counts) if is_beam else "",
        }

    @contextlib.contextmanager
    def _read(
        self,
        recording: Recording,
        text: str,
        sample_rate: int | None,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Iterator[tuple[Reading, list[KnownWord]]]:
        preprocessor = self._preprocessor
        words = known_words(text, preprocessor)
        if words and not any(word.is_spellable for word in words):
            unknown = dict.fromkeys(c for word in words for c in preprocessor.unknown(word.text))
            raise InputError(
                f"The text has {shortlist(map(repr, unknown))}, which the run's tokens lack. "
                "Write it as the training texts are, with numbers in words."
            )

        def passages() -> Iterator[Passage]:
            sources, wanted = [self.cutter.source(recording, sample_rate)], Wanted(scores=True)
            for decoded in self._route.run(sources, 1, None, wanted, self.heartbeat):
                for passage in decoded:
                    on_progress(passage.end_seconds)
                    yield passage

        with tempfile.TemporaryFile() as file:
            reading = Reading(passages(), self._labels, file)
            if words and not len(reading):
                raise InputError(
                    "The recording holds no speech, only silence or steady noise. Check it."
                )
            yield reading, words
