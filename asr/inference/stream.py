"""Recognise speech while it is spoken."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.decoding.beam import BeamSearch, Search
from asr.decoding.decoder import UtteranceScores, best_paths, path_scores
from asr.decoding.endpoints import Endpoints
from asr.inference.chunk_encoder import ChunkEncoder
from asr.inference.passage import Passage
from asr.inference.recordings import as_piece
from asr.inference.wording import Wording
from asr.support.errors import InputError
from asr.system.system import System
from asr.text.transcripts import LiveTranscript, Transcript


class Stream:
    """What it returns depends on the samples alone, and not on how they were split."""

    def __init__(
        self,
        system: System,
        encoder: ChunkEncoder,
        beam: BeamSearch | None,
        wording: Wording,
        pause_seconds: float,
    ) -> None:
        self._criterion, self._encoder, self._beam = system.criterion, encoder, beam
        self._wording, self._frame_seconds = wording, system.frame_seconds()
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
        """Decode these chunks. Return False if there were none."""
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
        if self._beam:
            self._search = self._search or self._beam.start(scores.transitions)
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
        scores, lengths = self._scores(emissions), torch.tensor([len(emissions)])
        path = best_paths(self._criterion, emissions[None], lengths)[0].numpy(force=True)
        on_path = scores.log_probabilities()[np.arange(len(path)), path]
        place = self._first_frame, self._frame_seconds, self._encoder.seconds
        passage = Passage(*place, path, on_path, scores)
        if self._search:
            passage = passage.searched(self._search.best())
        return self._wording.transcript([passage], self._final)

    def _scores(self, emissions: Tensor) -> UtteranceScores:
        return path_scores(self._criterion, emissions[None], torch.tensor([len(emissions)]))[0]
