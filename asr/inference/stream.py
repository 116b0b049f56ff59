"""Recognise speech while it is spoken, by running a streaming model a chunk at a time."""

import abc
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from asr.data.audio.mixing import Mixer
from asr.data.audio.resampling import Resampler
from asr.data.features.live import LiveLogMel
from asr.decoding.hypothesis import Hypothesis, Passage
from asr.decoding.words import WordTimer
from asr.distributed.device import using_tf32, without_cudnn_attention
from asr.inference.recordings import as_piece
from asr.models.base import StreamingEncoder
from asr.support.errors import InputError
from asr.support.stream_state import StreamState
from asr.tasks.task import LiveDecoder, Task
from asr.text.transcripts import LiveTranscript, Transcript


class ChunkStep(nn.Module):
    """Maps a chunk's filter banks and the state before it to its emissions and the next state."""

    def __init__(self, task: Task, chunk_seconds: float | None) -> None:
        super().__init__()
        self.chunk_frames = task.frames_in_chunk(chunk_seconds)
        assert isinstance(task.frontend, LiveLogMel)
        self.frontend, self.model = task.frontend, task.model
        model = cast(StreamingEncoder, self.model)
        self.feature_frames = self.chunk_frames * model.chunking.subsampling
        self.shift_samples = self.feature_frames * self.frontend.hop
        self.window_samples = self.frontend.padded_size(self.feature_frames)
        self._shapes = [*self.frontend.state_shapes(), *model.state_shapes()]
        self.state_size = StreamState.size(self._shapes)

    def forward(self, banks: Tensor, lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Run one chunk of `banks` [batch, frames, bins], whose first `lengths` are audio."""
        stream_state = StreamState(state, self._shapes)
        features = self.frontend.normalised(banks, stream_state)
        model = cast(StreamingEncoder, self.model)
        return model.chunk_outputs(features, lengths, stream_state), stream_state.state()


class ChunkEncoder:
    """Computes, chunk by chunk, the emissions of a whole recording under the same chunk mask."""

    def __init__(self, task: Task, chunk_seconds: float | None, sample_rate: int) -> None:
        self._step = step = ChunkStep(task, chunk_seconds)
        self._task, self._frontend, self._mixer = task, step.frontend, Mixer("a stream")
        self._resampler = Resampler(sample_rate, step.frontend.sample_rate)
        self._state = torch.zeros(1, step.state_size, device=task.device)
        self._held = np.empty(0, np.float32)  # Samples from the start of the next chunk's window.
        self._num_samples = self.num_frames = 0  # Samples received, and frames encoded.
        self.seconds = 0.0  # The length of the audio received.

    def feed(self, samples: ndarray) -> Iterator[Tensor]:
        """Take [samples, channels], and yield each completed chunk's [frames, classes]."""
        return self._whole_chunks(self._resampler.feed(self._mixer.feed(samples)))

    def finish(self) -> Iterator[Tensor]:
        rest = self._resampler.feed(self._mixer.finish()), self._resampler.finish()
        yield from self._whole_chunks(np.concatenate(rest))
        if not self._num_samples:
            return
        frontend, size = self._frontend, self._step.feature_frames
        tail = np.zeros(self._task.tail_samples, np.float32)
        yield from self._whole_chunks(tail, is_audio=False)
        if self.num_frames:
            self._held = np.pad(self._held, (0, frontend.span), mode="symmetric")
        else:
            self._held = frontend.prepare(self._held)
        while (left := frontend.num_frames(self._num_samples) - self.num_frames) > 0:
            yield self._encode(min(left, size))

    def _whole_chunks(self, samples: ndarray, is_audio: bool = True) -> Iterator[Tensor]:
        self._num_samples += len(samples)
        if is_audio:
            self.seconds = self._num_samples / self._frontend.sample_rate
        self._held = np.concatenate([self._held, samples])
        lead, window = self._frontend.lead, self._step.window_samples
        if not self.num_frames and lead + len(self._held) >= window:
            self._held = np.pad(self._held, (lead, 0), mode="symmetric")
        while len(self._held) >= window:
            yield self._encode(self._step.feature_frames)

    @torch.no_grad()
    def _encode(self, num_frames: int) -> Tensor:
        step, lengths = self._step, torch.tensor([num_frames])
        window = self._held[: step.window_samples]
        audio = torch.from_numpy(np.pad(window, (0, step.window_samples - len(window))))
        with using_tf32(self._task.tf32), without_cudnn_attention():
            banks = self._frontend.filter_banks(audio[None].to(self._state.device))
            with self._task.autocast():
                emissions, self._state = step(banks, lengths, self._state)
        self._held = self._held[step.shift_samples :]
        self.num_frames += num_frames
        return emissions[0, : int(step.model.output_lengths(lengths))]


class Stream(abc.ABC):
    """Transcribes live audio. Results depend on the samples alone, not on how they were split."""

    def __init__(self) -> None:
        self._transcript = self._final = LiveTranscript.empty()
        self._is_finished = False

    def feed(self, samples: ndarray | Tensor, *, catch_up: bool = False) -> LiveTranscript:
        """Take the next samples, any number of them, and return the transcript so far.

        With `catch_up`, a model that is run again makes one pass for all these samples, and not
        one for each chunk. That keeps a slow model level with the speaker.
        """
        if self._is_finished:
            raise InputError("This stream is finished. Start another with recognizer.stream().")
        if (transcript := self._feed(as_piece(samples), catch_up)) is not None:
            self._transcript = transcript
        return self._transcript

    def finish(self) -> LiveTranscript:
        """Take what is left of the last chunk, and return the transcript, which is all final."""
        if not self._is_finished:
            self._is_finished = True
            self._finish()
        return self._final

    @abc.abstractmethod
    def _feed(self, samples: ndarray, catch_up: bool) -> LiveTranscript | None:
        """Return the transcript so far, or None if the samples complete no chunk."""

    @abc.abstractmethod
    def _finish(self) -> None:
        """Add all that is left to `_final`."""


class ChunkStream(Stream):
    def __init__(
        self, encoder: ChunkEncoder, decoder: LiveDecoder, timer: WordTimer, frame_seconds: float
    ) -> None:
        super().__init__()
        self._encoder, self._decoder, self._timer = encoder, decoder, timer
        self._frame_seconds, self._first_frame = frame_seconds, 0  # The open utterance's start.

    def _feed(self, samples: ndarray, catch_up: bool) -> LiveTranscript | None:
        num_frames = self._encoder.num_frames
        self._decode(self._encoder.feed(samples))
        if self._encoder.num_frames == num_frames:
            return None
        return self._final.with_partial(self._words(*self._decoder.current()))

    def _finish(self) -> None:
        self._decode(self._encoder.finish())
        self._end_utterance(*self._decoder.current())

    def _decode(self, chunks: Iterable[Tensor]) -> None:
        for emissions in chunks:
            for utterance in self._decoder.feed(emissions):
                self._end_utterance(*utterance)

    def _end_utterance(self, hypothesis: Hypothesis, num_frames: int) -> None:
        if words := self._words(hypothesis, num_frames):
            self._final = self._final.with_final(words)
        self._first_frame += num_frames

    def _words(self, hypothesis: Hypothesis, num_frames: int) -> Transcript:
        span = self._first_frame, num_frames, self._frame_seconds, self._encoder.seconds
        return self._timer.transcript([Passage(hypothesis, *span)], self._final)
