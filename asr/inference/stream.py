"""Recognise speech while it is spoken."""

from collections.abc import Iterable

import torch
from numpy import ndarray
from torch import Tensor

from asr.decoding.beam import BeamSearch, Search
from asr.decoding.confidence import Calibration
from asr.decoding.decoder import Decoder, UtteranceScores, path_scores
from asr.decoding.endpoints import Endpoints
from asr.inference.chunk_encoder import ChunkEncoder
from asr.inference.recordings import as_piece
from asr.inference.wording import Wording, frame_times
from asr.support.errors import InputError
from asr.system.system import System
from asr.text.transcripts import LiveTranscript, Transcript, Word


class Stream:
    """What it returns depends on the samples alone, and not on how they were split."""

    def __init__(
        self,
        system: System,
        encoder: ChunkEncoder,
        decoder: Decoder,
        wording: Wording,
        calibration: Calibration | None,
        pause_seconds: float,
    ) -> None:
        self._criterion, self._encoder, self._decoder = system.criterion, encoder, decoder
        self._wording, self._calibration = wording, calibration
        self._frame_seconds = system.frame_seconds()
        self._endpoints = Endpoints(wording.labels, self._frame_seconds, pause_seconds)
        self._transcript = self._final = LiveTranscript.empty()
        self._is_finished = False
        # Of the open utterance: the frames before it, its own, and its beam.
        self._first_frame = 0
        self._emissions: list[Tensor] = []
        self._search: Search | None = None

    def feed(self, samples: ndarray | Tensor) -> LiveTranscript:
        """Take the next samples, any number of them, and return the transcript so far."""
        if self._is_finished:
            raise InputError("This stream is finished. Start another with recognizer.stream().")
        if self._take(self._encoder.feed(as_piece(samples))):
            self._transcript = self._final.with_partial(self._open_utterance())
        return self._transcript

    def finish(self) -> LiveTranscript:
        """Take what is left of the last chunk, and return the transcript, which is all final."""
        if not self._is_finished:
            self._is_finished = True
            self._take(self._encoder.finish())
            self._end_utterance()
        return self._final

    def _take(self, chunks: Iterable[Tensor]) -> bool:
        """Whether there was any."""
        found = False
        for emissions in chunks:
            scores, done, found = self._scores(emissions), 0, True
            for end in self._endpoints.within(scores.frames.argmax(1).tolist()):
                self._add(emissions, scores, slice(done, end))
                self._end_utterance()
                done = end
            self._add(emissions, scores, slice(done, None))
        return found

    def _add(self, emissions: Tensor, scores: UtteranceScores, frames: slice) -> None:
        if not len(emissions[frames]):
            return
        self._emissions.append(emissions[frames])
        if isinstance(self._decoder, BeamSearch):
            self._search = self._search or self._decoder.start(scores.transitions)
            self._search.feed(scores.frames[frames])

    def _end_utterance(self) -> None:
        if utterance := self._open_utterance():
            self._final = self._final.with_final(utterance)
        self._first_frame += sum(map(len, self._emissions))
        self._emissions, self._search = [], None

    def _open_utterance(self) -> Transcript:
        if not self._emissions:
            return Transcript([])
        self._emissions = [emissions := torch.cat(self._emissions)]
        if self._search:
            hypotheses = self._search.best()
        else:
            (hypotheses,) = self._decoder.decode(emissions[None], torch.tensor([len(emissions)]))
        start = self._first_frame * self._frame_seconds
        times = frame_times(start, len(emissions), self._frame_seconds, self._encoder.seconds)
        path, scores = hypotheses[0].path, self._scores(emissions)
        words: list[Word] = []
        spaced: list[bool] = []
        for word, has_space in self._wording.words(path, scores, times, self._calibration):
            if not words and self._final.words:
                has_space = self._wording.has_space(self._final.words[-1], word)
            before = words or self._final.words
            words.append(word.after(before[-1]) if before else word)
            spaced.append(has_space)
        nbest = [(each.text, each.score) for each in hypotheses if each.score is not None]
        return Transcript(words, nbest, spaced)

    def _scores(self, emissions: Tensor) -> UtteranceScores:
        return path_scores(self._criterion, emissions[None], torch.tensor([len(emissions)]))[0]
