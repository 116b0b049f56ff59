"""Run a streaming model over samples as they come, a chunk at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from asr.data.audio.mixing import Mixer
from asr.data.audio.resampling import Resampler
from asr.data.features.live import LiveLogMel
from asr.distributed.device import using_tf32
from asr.support.past import Past
from asr.system.streaming import chunk_frames, tail_samples
from asr.system.system import System


class ChunkStep(nn.Module):
    """A chunk's filter banks and the state before it, to its emissions and the state after it."""

    def __init__(self, system: System, chunk_seconds: float | None) -> None:
        super().__init__()
        self.chunk_frames = chunk_frames(system.model, chunk_seconds)
        assert isinstance(system.frontend, LiveLogMel) and system.model.chunking
        self.frontend, self.model = system.frontend, system.model
        self.feature_frames = self.chunk_frames * system.model.chunking.subsampling
        self.shift_samples = self.feature_frames * self.frontend.hop
        self.window_samples = self.frontend.padded_size(self.feature_frames)
        self._shapes = [*self.frontend.past_shapes(), *self.model.past_shapes()]
        self.state_size = Past.size(self._shapes)

    def forward(self, banks: Tensor, lengths: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`banks` are [batch, frames, bins], of which `lengths` are audio."""
        past = Past(state, self._shapes)
        features = self.frontend.normalised(banks, past)
        return self.model.emissions_of_chunk(features, lengths, past), past.state()


class ChunkEncoder:
    """It gives the emissions that the route gives a whole recording under the same chunk mask."""

    def __init__(self, system: System, chunk_seconds: float | None, sample_rate: int) -> None:
        self._step = step = ChunkStep(system, chunk_seconds)
        self._system, self._frontend, self._mixer = system, step.frontend, Mixer("a stream")
        self._resampler = Resampler(sample_rate, step.frontend.sample_rate)
        self._state = torch.zeros(1, step.state_size, device=system.device)
        self._held = np.empty(0, np.float32)  # Once there is a chunk, from its first frame's start.
        self._num_samples = self._num_frames = 0  # Those that came, and those that were encoded.
        self.seconds = 0.0  # Of the audio that came.

    def feed(self, samples: ndarray) -> Iterator[Tensor]:
        """The emissions [frames, classes] of each chunk that [samples, channels] complete."""
        return self._whole_chunks(self._resampler.feed(self._mixer.feed(samples)))

    def finish(self) -> Iterator[Tensor]:
        rest = self._resampler.feed(self._mixer.finish()), self._resampler.finish()
        yield from self._whole_chunks(np.concatenate(rest))
        if not self._num_samples:
            return
        frontend, size = self._frontend, self._step.feature_frames
        tail = np.zeros(tail_samples(self._step.model, frontend.sample_rate), np.float32)
        yield from self._whole_chunks(tail, is_audio=False)
        if self._num_frames:
            self._held = np.pad(self._held, (0, frontend.span), mode="symmetric")
        else:
            self._held = frontend.prepare(self._held)
        while (left := frontend.num_frames(self._num_samples) - self._num_frames) > 0:
            yield self._encode(min(left, size))

    def _whole_chunks(self, samples: ndarray, is_audio: bool = True) -> Iterator[Tensor]:
        self._num_samples += len(samples)
        if is_audio:
            self.seconds = self._num_samples / self._frontend.sample_rate
        self._held = np.concatenate([self._held, samples])
        lead, window = self._frontend.lead, self._step.window_samples
        if not self._num_frames and lead + len(self._held) >= window:
            self._held = np.pad(self._held, (lead, 0), mode="symmetric")
        while len(self._held) >= window:
            yield self._encode(self._step.feature_frames)

    @torch.no_grad()
    def _encode(self, num_frames: int) -> Tensor:
        step, lengths = self._step, torch.tensor([num_frames])
        window = self._held[: step.window_samples]
        audio = torch.from_numpy(np.pad(window, (0, step.window_samples - len(window))))
        with using_tf32(self._system.tf32):
            banks = self._frontend.filter_banks(audio[None].to(self._state.device))
            with self._system.autocast():
                emissions, self._state = step(banks, lengths, self._state)
        self._held = self._held[step.shift_samples :]
        self._num_frames += num_frames
        return emissions[0, : int(step.model.output_lengths(lengths))]
