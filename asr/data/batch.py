"""Pad examples into a batch, and turn a batch into features on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asr.data.augment import apply_masks
from asr.data.examples import Example
from asr.data.features import Frontend


class Batch:
    """One forward pass. Only `inputs` goes to the device as it is; the rest stays on the host.

    With no readable example it holds a dummy row, which has no id and so no weight: its rank must
    still run the model, to join the collectives. It is a plain class because FSDP copies the
    tensors of any container that it knows to the device.
    """

    def __init__(self, examples: Sequence[Example], frontend: Frontend) -> None:
        self.failed = [each for each in examples if each.error]
        rows = [each for each in examples if not each.error]
        self.ids = [each.id for each in rows]
        self.positions = [each.position for each in rows]
        self.references = [each.reference for each in rows]
        self.seconds = sum(each.seconds for each in rows)
        self._targets = [each.target.numpy() for each in rows] or [torch.zeros(1).long().numpy()]
        self.lengths = torch.tensor([each.num_frames for each in rows] or [frontend.dummy_frames])
        self.masks = torch.tensor([each.masks for each in rows] or [[]], dtype=torch.long)

        is_audio = bool(rows) and rows[0].inputs.ndim == 1
        frames = max(self.lengths.tolist())
        frames += -frames % (frontend if is_audio else Frontend).frame_multiple
        self.padded_seconds = self.seconds * len(rows) * frames / sum(self.lengths.tolist())
        if is_audio:
            self.inputs = torch.zeros(len(rows), frontend.padded_size(frames))
        else:
            bins = rows[0].inputs.shape[1] if rows else frontend.num_features
            self.inputs = torch.zeros(len(self.lengths), frames, bins)
        for padded, example in zip(self.inputs.numpy(), rows):
            padded[: len(example.inputs)] = example.inputs

    @property
    def targets(self) -> list[Tensor]:
        # They travel as arrays: a worker would give each tensor a shared memory file of its own.
        return [torch.from_numpy(target) for target in self._targets]

    def features(self, frontend: Frontend, device: torch.device) -> Tensor:
        """[batch, bins, frames], without their masks."""
        inputs = self.inputs.to(device, non_blocking=True)
        return frontend(inputs, self.lengths) if inputs.dim() == 2 else inputs.transpose(1, 2)

    def augment(self, features: Tensor) -> Tensor:
        return apply_masks(features, self.masks)

    def pin_memory(self) -> "Batch":
        """The DataLoader calls this, so that the copies to a GPU are asynchronous."""
        self.inputs, self.lengths = self.inputs.pin_memory(), self.lengths.pin_memory()
        return self
