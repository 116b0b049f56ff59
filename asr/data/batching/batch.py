"""Pad examples into a batch, and turn a batch into features on the device."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr.data.batching.examples import Example
from asr.data.batching.shapes import rounded_rows, rounded_steps
from asr.data.features.augment import apply_masks
from asr.data.features.frontend import Frontend, Stage


class Packed(NamedTuple):
    """What the criterion needs of a batch. Filler rows have no part in it."""

    targets: Any  # As the criterion takes them.
    num_frames: Tensor  # [batch], of emissions.
    fits: Tensor  # [batch]: whether the row is no dummy and its target fits its frames.


class Batch:
    """One forward pass, on the host. `stage` says what its `inputs` are.

    With no readable example it holds a dummy row, which has no id and so no weight: its rank must
    still run the model, to join the collectives. With `rounded`, silent filler rows and frames
    bring it to one of a few shapes. It is a plain class because FSDP copies the tensors of any
    container that it knows to the device.

    With two views, the model gets all rows twice over, under other masks and other dropout.
    """

    packed: Packed  # Set by whoever feeds the batch to a criterion.

    def __init__(
        self,
        examples: Sequence[Example],
        frontend: Frontend,
        stage: Stage = Stage.AUDIO,
        rounded: bool = False,
    ) -> None:
        self.stage = stage
        self.failed = [example for example in examples if example.error]
        rows = [example for example in examples if not example.error]
        self.ids = [row.id for row in rows]
        self.positions = [row.position for row in rows]
        self.references = [row.reference for row in rows]
        self.seconds = sum(row.seconds for row in rows)
        self._targets = [row.target.numpy() for row in rows] or [torch.zeros(1).long().numpy()]

        step = frontend.step_frames(stage)
        dummy = frontend.dummy_frames if stage is Stage.AUDIO else Frontend.dummy_frames
        lengths = [row.num_frames for row in rows] or [dummy]
        steps, num_rows = -(-max(lengths) // step), len(lengths)
        if rounded:
            steps, num_rows = rounded_steps(steps), rounded_rows(num_rows)
        frames = steps * step
        self.padded_seconds = self.seconds * num_rows * frames / sum(lengths)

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

        # A tensor, but an array while it travels through a pipe.
        self.inputs: Any = torch.zeros(num_rows, *frontend.row_shape(stage, frames))
        for padded, example in zip(self.inputs.numpy(), rows):
            padded[: len(example.inputs)] = example.inputs

    @property
    def targets(self) -> list[Tensor]:
        return [torch.from_numpy(target) for target in self._targets]

    def features(self, frontend: Frontend, device: torch.device) -> Tensor:
        """[batch, bins, frames], without their masks."""
        inputs = self.inputs.to(device, non_blocking=True)
        if self.stage is Stage.AUDIO:
            features = frontend(inputs, self.lengths[: len(inputs)])
        else:
            features = inputs.transpose(1, 2)
        return features if self.num_views == 1 else torch.cat([features] * self.num_views)

    def augment(self, features: Tensor) -> Tensor:
        return apply_masks(features, self.masks)

    def pin_memory(self) -> "Batch":
        """The DataLoader calls this, so that every copy to a GPU is asynchronous."""
        vars(self).update(self._small_tensors(Tensor.pin_memory), inputs=self.inputs.pin_memory())
        return self

    def __getstate__(self) -> dict[str, Any]:
        # They travel as arrays: a worker would give each tensor a shared memory file of its own.
        return vars(self) | self._small_tensors(Tensor.numpy)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update(
            self._small_tensors(torch.from_numpy), inputs=torch.as_tensor(self.inputs)
        )

    def _small_tensors(self, function: Callable[[Any], Any]) -> dict[str, Any]:
        mapped = {name: function(vars(self)[name]) for name in ("lengths", "masks", "dropout_keys")}
        if hasattr(self, "packed"):
            targets, num_frames, fits = self.packed
            mapped["packed"] = Packed(targets.map(function), function(num_frames), function(fits))
        return mapped
