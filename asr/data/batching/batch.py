"""Pad examples into a batch, and turn a batch into features on the device."""

import copy
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.data.batching.examples import Example
from asr.data.batching.plan import rounded_rows, rounded_steps
from asr.data.features.augment import apply_masks
from asr.data.features.frontend import Frontend, Stage

_FULL_SCALE = 2**15  # The full scale of 16-bit samples.


class Packed(NamedTuple):
    """A batch's inputs to the criterion. Filler rows are included only if its shape is rounded."""

    targets: Any  # The targets in the form that the criterion takes.
    num_frames: Tensor  # [batch]: each row's number of emission frames.
    fits: Tensor  # [batch]: whether the row is an utterance whose target fits its frames.
    weights: list[int]  # What each row adds to the divisor of the summed losses.


class Batch:
    """The utterances of one forward pass. `stage` says what its `inputs` are.

    With no readable example it holds a dummy row, which has no id and so no weight: its rank must
    still run the model, to join the collectives. With `rounded`, silent filler rows and frames
    bring it to one of a few shapes. It is a plain class because FSDP copies the tensors of any
    container that it knows to the device.

    With two views, the model gets all rows twice over, each time with different masks and dropout.
    With `compact`, audio is held as 16-bit samples if that loses nothing. Rows are padded to at
    least `least_frames`.
    """

    packed: Packed  # Set by whoever feeds the batch to a criterion.
    _host_lengths: Tensor | None = None

    def __init__(
        self,
        examples: Sequence[Example],
        frontend: Frontend,
        stage: Stage = Stage.AUDIO,
        rounded: bool = False,
        compact: bool = False,
        least_frames: int = 0,
    ) -> None:
        self.stage = stage
        self.failed = [example for example in examples if example.error]
        rows = [example for example in examples if not example.error]
        self.ids = [row.id for row in rows]
        self.positions = [row.position for row in rows]
        self.languages = [row.language for row in rows]
        self.references = [row.reference for row in rows]
        self.num_utterances = [row.num_utterances for row in rows]
        self.seconds = sum(row.seconds for row in rows)
        self._targets = [row.target.numpy() for row in rows] or [torch.zeros(1).long().numpy()]

        step = frontend.step_frames(stage)
        dummy = frontend.dummy_frames if stage is Stage.AUDIO else Frontend.dummy_frames
        lengths = [row.num_frames for row in rows] or [dummy]
        steps, num_rows = -(-max(*lengths, least_frames) // step), len(lengths)
        if rounded:
            steps, num_rows = rounded_steps(steps), rounded_rows(num_rows)
        frames = steps * step
        row_seconds = frontend.window_seconds or self.seconds * frames / sum(lengths)
        self.padded_seconds = num_rows * row_seconds

        views = [[row.masks for row in rows]]
        if second := [row.second_masks for row in rows if row.second_masks is not None]:
            views.append(second)
        self.num_views, num_fillers = len(views), num_rows - len(rows)
        lengths += [min(lengths)] * (num_rows - len(lengths))
        self.lengths = torch.tensor(lengths * len(views))
        num_masks = len(rows[0].masks) if rows else 0
        masks = torch.zeros(len(views), num_rows, num_masks, 4, dtype=torch.long)
        if num_masks:
            masks[:, : len(rows)] = torch.tensor(views)
        self.masks = masks.flatten(0, 1)
        names = [name.encode(errors="replace") for name in self.ids] + [b""] * num_fillers
        keys = [zlib.crc32(name, view) for view in range(len(views)) for name in names]
        self.dropout_keys = torch.tensor(keys)

        arrays = [row.inputs for row in rows]
        if compact and stage is Stage.AUDIO:
            arrays = _as_16_bits(arrays) or arrays
        dtype = np.int16 if arrays and arrays[0].dtype == np.int16 else np.float32
        inputs = np.zeros((num_rows, *frontend.row_shape(stage, frames)), dtype)
        for padded, array in zip(inputs, arrays):
            padded[: len(array)] = array
        self.inputs = torch.from_numpy(inputs)

    @property
    def targets(self) -> list[Tensor]:
        return [torch.from_numpy(target) for target in self._targets]

    @property
    def host_lengths(self) -> Tensor:
        """The lengths on the host, even after the batch has moved to a device."""
        return self.lengths if self._host_lengths is None else self._host_lengths

    def features(self, frontend: Frontend, device: torch.device) -> Tensor:
        """Compute the features [batch, bins, frames], before SpecAugment masks them."""
        inputs = self.inputs.to(device, non_blocking=True)
        if self.stage is Stage.AUDIO:
            samples = inputs / _FULL_SCALE if inputs.dtype == torch.int16 else inputs
            features = frontend(samples, self.lengths[: len(inputs)])
        else:
            features = inputs.transpose(1, 2)
        return features if self.num_views == 1 else torch.cat([features] * self.num_views)

    def views_of(self, outputs: Tensor) -> list[Tensor]:
        """Split a model's outputs into the views, without the rows that have no packed target."""
        views = outputs.chunk(self.num_views) if self.num_views > 1 else [outputs]
        count = len(self.packed.num_frames)
        return [view[:count] if count < len(view) else view for view in views]

    def augment(self, features: Tensor) -> Tensor:
        return apply_masks(features, self.masks)

    def to(self, device: torch.device) -> "Batch":
        """Return a copy with all its tensors on the device."""
        moved = self.map(lambda tensor: tensor.to(device, non_blocking=True))
        moved._host_lengths = self.host_lengths
        return moved

    def pin_memory(self) -> "Batch":
        """Return a copy in pinned memory, from which a GPU copies without the host's help."""
        return self.map(Tensor.pin_memory)

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """Return a copy with `function` applied to each tensor, always in the same order."""
        mapped = copy.copy(self)
        for name in ("inputs", "lengths", "masks", "dropout_keys"):
            setattr(mapped, name, function(getattr(self, name)))
        # A criterion of the user's gets its targets as a plain list, and its lengths on the host.
        if hasattr(self, "packed") and not isinstance(self.packed.targets, list):
            targets, num_frames, fits, weights = self.packed
            tensors = targets.map(function), function(num_frames), function(fits)
            mapped.packed = Packed(*tensors, weights)
        return mapped

    def tensors(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        self.map(tensors.append)
        return tensors


def _as_16_bits(rows: list[ndarray]) -> list[ndarray] | None:
    """Convert the samples to int16. Return None if any of them would change."""
    narrow = []
    for row in rows:
        scaled = row * _FULL_SCALE
        with np.errstate(invalid="ignore"):
            narrow.append(scaled.astype(np.int16))
        if not np.array_equal(narrow[-1], scaled):
            return None
    return narrow
