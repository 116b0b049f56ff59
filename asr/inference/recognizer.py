"""Transcribe, stream and align with a trained run, given only its folder."""

import argparse
import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from numpy import ndarray

from asr.alignment.aligner import LENIENT_EDGE_COST, STRICT_EDGE_COST, Aligner
from asr.alignment.coverage import Alignment, build_alignment
from asr.alignment.emissions import RecordingEmissions
from asr.alignment.known_text import KnownWord, known_words
from asr.config.load import Overrides, as_overrides
from asr.data.audio.resampling import HIGHEST_RATE, LOWEST_RATE
from asr.data.hashing import digest
from asr.decoding.hotwords import read_hotwords, spell_hotwords
from asr.decoding.hypothesis import Passage
from asr.decoding.search import BeamSearch
from asr.decoding.words import WordTimer
from asr.distributed.cluster import check_cards
from asr.distributed.device import reader_threads
from asr.distributed.memory import Heap, restore_heap
from asr.inference.recordings import Recording
from asr.inference.rerun import RerunStream
from asr.inference.route import Decoded, InferenceOptions, Route
from asr.inference.sources import WindowSource
from asr.inference.stream import ChunkEncoder, ChunkStream, Stream
from asr.inference.vad import Silero
from asr.runs.run import Run
from asr.runs.search import RunSearch
from asr.runs.tuned import load_calibration, parameter_hash
from asr.runs.weights import fingerprint
from asr.support import cli, defaults
from asr.support.errors import InputError, shortlist
from asr.support.files import file_checksum
from asr.support.log import log
from asr.support.native import jit
from asr.support.parallel import available_cores
from asr.tasks.seq2seq import Seq2SeqTask, language_settings
from asr.tasks.task import Wanted, check_chunk_seconds
from asr.text.fitting import TextFitter
from asr.text.transcripts import Transcript

# Words and phrases, or the path of a file with one on each line.
Hotwords = Iterable[str] | os.PathLike[str] | None

_SHORTEST_WINDOW, _LONGEST_WINDOW = 1, 1e9  # Seconds. The second stands in for infinity.
_FEWEST_FOUND = 0.02  # If a smaller share of words is found, the model does not know this speech.


class Recognizer:
    def __init__(
        self, run: Run, options: InferenceOptions, device: str | torch.device | None = None
    ) -> None:
        jit.guard_forks()
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda":
            check_cards([torch.cuda.current_device() if device.index is None else device.index])
        self._task = task = run.task(*run.weights(best=not options.load_last)).place_on(device)
        self._run, self._tokenizer, self._vad = run, run.tokenizer, (vad := options.vad)
        beam = bool(run.tuned_search) if options.beam is None else options.beam
        window_seconds = options.window_seconds or run.window_seconds
        if not window_seconds >= _SHORTEST_WINDOW:
            raise InputError(
                f"window_seconds is {window_seconds}. Give {_SHORTEST_WINDOW} or more."
            )
        if vad not in (None, "silero"):
            raise InputError(f'vad is {vad!r}. Give "silero" or None.')
        window_seconds, detector = min(window_seconds, _LONGEST_WINDOW), Silero() if vad else None
        self._route = Route(task, window_seconds, detector)
        self.num_parameters = sum(weight.numel() for weight in task.parameters())
        self.cutter = self._route.cutter
        self._usual_beam = self._beam if beam else None
        self._biased: dict[tuple[str, ...], BeamSearch] = {}  # For the latest hotwords.
        self._calibration = functools.cache(functools.partial(load_calibration, run.folder, task))
        # A job sets these. `heartbeat` is called before each batch, and may raise to cancel.
        self.num_workers = reader_threads(task.device, available_cores())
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
        """Load a trained run from its folder.

        `beam` searches as the run was tuned, else as its config says, after any `overrides`. It is
        on by default if the run keeps a tuned search. With `vad`, the model gets only the speech
        that this voice activity detector finds. `precision` replaces the run's `optim.precision`.
        """
        overrides = [*as_overrides(overrides), *cli.precision_overrides(precision)]
        options = InferenceOptions(load_last, beam, window_seconds=window_seconds, vad=vad)
        return cls(Run.open(run, overrides, config=config, trust_code=trust_code), options, device)

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> "Recognizer":
        options = cli.options(InferenceOptions, args)
        return cls(Run.open(**args.run), options, "cpu" if args.disable_cuda else None)

    def transcribe(
        self,
        recording: Recording,
        sample_rate: int | None = None,
        hotwords: Hotwords = None,
        *,
        language: str | None = None,
    ) -> Transcript:
        """Transcribe a file, or samples at `sample_rate` (default: the model's), to a `str`.

        Whisper is told the `language`, in place of the run's. Other models have no use for it.
        """
        (result,) = self.transcribe_many([recording], sample_rate, hotwords, language=language)
        if isinstance(result, InputError):
            raise result
        return result

    def transcribe_many(
        self,
        recordings: Iterable[Recording] | Recording,
        sample_rate: int | None = None,
        hotwords: Hotwords = None,
        *,
        language: str | Iterable[str | None] | None = None,
    ) -> Iterator[Transcript | InputError]:
        """Transcribe in batches, and yield in order. An unreadable recording yields its error.

        `language` is one for all recordings, or one for each.
        """
        if isinstance(recordings, str | os.PathLike) or getattr(recordings, "ndim", 2) == 1:
            recordings = [cast(Recording, recordings)]
        sources = (
            self.cutter.source(recording, sample_rate)._replace(language=code)
            for recording, code in _with_languages(recordings, language)
        )
        outcomes = self.transcribe_sources(sources, hotwords)
        return (outcome if isinstance(outcome, InputError) else outcome[0] for outcome in outcomes)

    def transcribe_sources(
        self,
        sources: Iterable[WindowSource],
        hotwords: Hotwords = None,
        *,
        heartbeat: Callable[[], None] | None = None,
        on_words: Callable[[Transcript], object] | None = None,
    ) -> Iterator[tuple[Transcript, tuple[float, float]] | InputError]:
        """Transcribe sources made by `cutter`. Yield each transcript with its span in seconds.

        `on_words` gets a transcript's words a few at a time, as soon as they are known.
        """
        beam = self._beam_for(hotwords)
        timer, frame_seconds = self._timer_for(beam), self.cutter.grid.frame_seconds

        def outcome(decoded: Decoded) -> tuple[Transcript, tuple[float, float]] | InputError:
            try:
                transcript = timer.transcript(decoded, on_words=on_words)
            except InputError as error:
                return error
            transcript.seconds, (first, last) = decoded.seconds, decoded.frames
            return transcript, (first * frame_seconds, last * frame_seconds)

        settings = beam, None, heartbeat or self.heartbeat, bool(on_words)
        return map(outcome, self._route.run(sources, self.num_workers, *settings))

    def stream(
        self,
        sample_rate: int | None = None,
        hotwords: Hotwords = None,
        *,
        language: str | None = None,
        chunk_seconds: float | None = None,
        pause_seconds: float = defaults.PAUSE_SECONDS,
    ) -> Stream:
        """Start transcribing live samples. A pause of `pause_seconds` ends an utterance.

        A model that cannot stream is run over its open utterance again after each `chunk_seconds`.
        """
        rate = self.sample_rate if sample_rate is None else sample_rate
        if not (LOWEST_RATE <= rate <= HIGHEST_RATE and rate == int(rate)):
            raise InputError(f"sample_rate is {rate}. Give the samples a second, such as 16000.")
        if not 0 < pause_seconds <= _LONGEST_WINDOW:
            raise InputError(f"pause_seconds is {pause_seconds}. Give a number above 0.")
        beam, grid = self._beam_for(hotwords), self.cutter.grid
        self.check_language(language)
        if self._task.chunking:
            encoder = ChunkEncoder(self._task, chunk_seconds, int(rate))
            decoder = self._task.live_decoder(beam, pause_seconds)
            return ChunkStream(encoder, decoder, self._timer_for(beam), grid.frame_seconds)

        def transcribe(samples: ndarray) -> Transcript:
            source = self.cutter.source(samples)._replace(language=language or "", is_excerpt=True)
            recordings = self._route.run([source], 1, beam, None, self.heartbeat)
            with contextlib.closing(recordings):
                return self._timer_for(beam).transcript(next(recordings))

        chunk_seconds = defaults.RERUN_SECONDS if chunk_seconds is None else chunk_seconds
        check_chunk_seconds(chunk_seconds)
        return RerunStream(transcribe, grid, int(rate), chunk_seconds, pause_seconds)

    def check_language(self, language: str | None) -> None:
        """Raise `InputError` if the model is told its language, and cannot be told this one."""
        if language and isinstance(self._task, Seq2SeqTask):
            self._task.prompts.language_of(language, "language")

    @contextlib.contextmanager
    def dedicated(self) -> Iterator[None]:
        """Make calls faster in this block, for a program that does nothing but run models in it.

        Each weight is converted to the run's precision once, and freed memory is kept for the next
        pass. PyTorch keeps the converted weights of any model, so none may be trained meanwhile.
        """
        heartbeat, self.heartbeat = self.heartbeat, Heap(self.device).trim_if_grown
        try:
            with torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            self.heartbeat = heartbeat
            restore_heap()

    @property
    def sample_rate(self) -> int:
        """The sample rate that the model takes."""
        return self._task.frontend.sample_rate

    @property
    def device(self) -> torch.device:
        return self._task.device

    def _timer_for(self, beam: BeamSearch | None) -> WordTimer:
        return WordTimer(self._tokenizer.tokens, self._calibration(bool(beam)))

    @functools.cached_property
    def _beam(self) -> BeamSearch:
        return RunSearch(self._run).beam(self._task)

    @functools.cached_property
    def aligner(self) -> Aligner:
        return Aligner.of(self._task)

    def read_hotwords(self, path: os.PathLike[str]) -> list[str]:
        lists = read_hotwords(Path(path), TextFitter(self._tokenizer))
        if None not in lists:
            raise InputError(
                f"{path} has a list for each utterance, which only asr.evaluate takes. "
                "Write a word or a phrase on each line."
            )
        return lists[None]

    def _beam_for(self, hotwords: Hotwords) -> BeamSearch | None:
        if isinstance(hotwords, os.PathLike):
            return self._beam.with_hotwords({None: self.read_hotwords(hotwords)})
        if not (phrases := (hotwords,) if isinstance(hotwords, str) else tuple(hotwords or ())):
            return self._usual_beam
        if not all(isinstance(phrase, str) for phrase in phrases):
            raise InputError("hotwords must be a list of strings, each a word or a phrase.")
        if not (biased := self._biased.get(phrases)):
            entries = ((f"item {number}", phrase) for number, phrase in enumerate(phrases))
            written = spell_hotwords(entries, TextFitter(self._tokenizer), "hotwords")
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
        """Return the words of a known text, as the run writes them, with their times.

        Words that are not spoken are left out, unless `every_word` is set.
        """
        with self._read(recording, text, sample_rate) as (emissions, words, seconds):
            if not every_word or not words:
                match = self.aligner.find(emissions, words, LENIENT_EDGE_COST)
                if sum(map(bool, match.timings)) >= _FEWEST_FOUND * len(words):
                    return build_alignment(emissions, words, match, seconds)
            forced = self.aligner.force(emissions, words)
            if not every_word:
                name = recording if isinstance(recording, str | os.PathLike) else "the recording"
                log.warning(
                    f"The model finds almost none of the text in {name}, so the times are those of "
                    "the least bad fit. Check that the two belong together."
                )
            return build_alignment(emissions, words, forced, seconds)

    def find_spoken(
        self, recording: Recording, text: str, on_progress: Callable[[float], None]
    ) -> Alignment:
        """Align a text without ever forcing a word. Call `on_progress` with the seconds done."""
        with self._read(recording, text, None, on_progress) as (emissions, words, seconds):
            if not words:
                raise InputError("The text has no words. Check it.")
            match = self.aligner.find(emissions, words, STRICT_EDGE_COST)
            return build_alignment(emissions, words, match, seconds)

    def fingerprint(self) -> str:
        """Hash the settings that decide the results, so that a resumed job can check them."""
        is_beam = bool(self._usual_beam)
        settings = self._run.search_settings.model_dump() if is_beam else None
        calibration = load_calibration(self._run.folder, self._task, is_beam, quietly=True)
        route = self.cutter.grid.window_seconds, self._vad, *language_settings(self._run.config)
        return digest(parameter_hash(self._task), settings, calibration, *route)

    def weights_hash(self) -> str:
        return fingerprint(self._task.state_dict())

    def input_hashes(self) -> dict[str, str]:
        """Hash each input that `fingerprint` does not cover, for a resumed job to check."""
        is_beam = bool(self._usual_beam)
        lm_path = RunSearch(self._run).lm_path if is_beam else None
        return {
            "weights": self.weights_hash(),
            "tokens": digest(self._tokenizer.files()[self._run.folder.tokenizer.name]),
            "precision settings": self._run.config.optim.precision,
            "language model files": file_checksum(lm_path) if lm_path else "",
            "known words": digest(self._run.text.counts) if is_beam else "",
        }

    @contextlib.contextmanager
    def _read(
        self,
        recording: Recording,
        text: str,
        sample_rate: int | None,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Iterator[tuple[RecordingEmissions, list[KnownWord], float]]:
        tokenizer, labels = self._tokenizer, self.aligner.labels
        words = known_words(text, tokenizer)
        if words and not any(word.is_spellable for word in words):
            unknown = dict.fromkeys(c for word in words for c in tokenizer.unknown(word.text))
            raise InputError(
                f"The text has {shortlist(map(repr, unknown))}, which the run's tokens lack. "
                "Write it as the training texts are, with numbers in words."
            )

        def reported(passages: Iterable[Passage]) -> Iterator[Passage]:
            for passage in passages:
                on_progress(passage.end_seconds)
                yield passage

        sources, wanted = [self.cutter.source(recording, sample_rate)], Wanted(scores=True)
        recordings = self._route.run(sources, 1, None, wanted, self.heartbeat)
        with tempfile.TemporaryFile() as file, contextlib.closing(recordings):
            emissions = RecordingEmissions(reported(decoded := next(recordings)), labels, file)
            if words and not len(emissions):
                raise InputError(
                    "The recording holds no speech, only silence or steady noise. Check it."
                )
            yield emissions, words, decoded.seconds


def _with_languages(
    recordings: Iterable[Recording], language: str | Iterable[str | None] | None
) -> Iterator[tuple[Recording, str]]:
    if language is None or isinstance(language, str):
        yield from zip(recordings, itertools.repeat(language or ""))
        return
    absent: Any = object()
    for recording, code in itertools.zip_longest(recordings, language, fillvalue=absent):
        if recording is absent or not isinstance(code, str | None):
            raise InputError("language must be one code, or a list with one for each recording.")
        yield recording, code or ""
