"""Prepare the input of a model that takes raw audio. This front end's frames are samples."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.data.features.frontend import Frontend, Stage
from asr.support.errors import InputError

_STEP_SECONDS = 0.16  # Batches are padded to a multiple of about this, or of 8 shorter frames.


class Waveform(Frontend):
    """`steps` are the sizes and strides of the encoder's windows, and `width` is its state size."""

    cached_stage = Stage.STATES

    def __init__(
        self,
        sample_rate: int,
        normalise: bool,
        steps: Sequence[tuple[int, int]],
        width: int,
        window_seconds: float | None = None,
    ) -> None:
        super().__init__(1, sample_rate)
        self.normalise, self.width, self.window_seconds = normalise, width, window_seconds
        self.hop = self.span = 1  # The samples between the encoder's frames, and in one of them.
        for kernel, stride in steps:
            self.span, self.hop = self.span + (kernel - 1) * self.hop, self.hop * stride
        self.dummy_frames = self.span + 16 * self.hop
        self._step_states = min(max(round(_STEP_SECONDS * sample_rate / self.hop), 1), 8)
        self.frame_multiple = self._step_states * self.hop
        # If set, this maps audio to a frozen encoder's outputs, which the cache then holds.
        self.encode: Callable[[Tensor], Tensor] | None = None

    def num_frames(self, num_samples: int) -> int:
        return max(num_samples, self.span)

    def num_states(self, num_samples: int) -> int:
        return (num_samples - self.span) // self.hop + 1

    def padded_size(self, num_frames: int) -> int:
        return num_frames

    def row_shape(self, stage: Stage, num_frames: int) -> tuple[int, ...]:
        if stage is Stage.STATES:
            return num_frames, self.width
        return super().row_shape(stage, num_frames)

    def step_frames(self, stage: Stage) -> int:
        return self._step_states if stage is Stage.STATES else self.frame_multiple

    def mask_shape(self, inputs: ndarray, num_frames: int) -> tuple[int, int]:
        """Return the encoder's channels and frames, which is where the masks apply."""
        if inputs.ndim == 1:  # For raw audio, `num_frames` counts samples.
            num_frames = self.num_states(num_frames)
        return self.width, num_frames

    def prepare(self, samples: ndarray) -> ndarray:
        if self.normalise:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(1e-7))
        return np.pad(samples, (0, max(self.span - len(samples), 0)))

    def forward(self, audio: Tensor, lengths: Tensor) -> Tensor:
        return audio[:, None]

    def to_cache(self, samples: ndarray) -> Tensor:
        if not self.encode:  # Only the process that prepares a job fills the cache.
            raise InputError(
                "The encoder's cache is not here. Set data.cache_dir to a shared folder."
            )
        return self.encode(torch.from_numpy(self.prepare(samples))[None, None])[0]
