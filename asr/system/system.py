"""The model and the criterion as one module, which is what the ranks keep in step."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr.config import Config
from asr.data.batching.batch import Batch, Packed
from asr.data.features.frontend import Stage
from asr.models import Conformer
from asr.models.dropout import dropout_by_batch, keyed_dropout
from asr.models.pretrained.model import Pretrained
from asr.system.components import make_criterion, make_frontend, make_model
from asr.text import Preprocessor
from asr.training.timers import Timers


class Output(NamedTuple):
    losses: Tensor  # [batch], each over its target's length
    labels: Tensor  # [batch, frames]: the collapsed best paths
    num_labels: Tensor  # [batch]
    emissions: Tensor  # [batch, frames, classes]


class System(nn.Module):
    def __init__(self, config: Config, preprocessor: Preprocessor, download: bool = False) -> None:
        super().__init__()
        self.frontend = make_frontend(config)
        self.dtype = torch.float32  # Of the model's products.
        self.dropout_seed = 0  # With an utterance's id, it decides that utterance's masks.
        self._keys_dropout = config.optim.keyed_dropout or config.optim.compile
        # A criterion of the user's gets plain lists, and may keep state that a worker would lack.
        self.packs_ahead = config.has_built_in_criterion
        torch.default_generator.manual_seed(config.seed)
        self.criterion = make_criterion(config, preprocessor)
        self.model = make_model(config, self.criterion.num_outputs, download)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def forward(self, batch: Batch, timers: Timers) -> Output:
        with timers.phase("features"):
            features = batch.features(self.frontend, self.device)
        with timers.phase("model_fwd"), self.autocast():
            weighted = self.emit(batch, features)
        with timers.phase("crit_fwd"):
            targets, lengths, _ = self.packed(batch)
            if len(lengths) < len(batch.lengths):  # The rest are filler rows.
                weighted = [(share, each[: len(lengths)]) for share, each in weighted]
            losses = torch.stack(
                [share * self.criterion(each, targets, lengths, "none") for share, each in weighted]
            ).sum(0)
        # Decoding belongs in here, where sharded transitions are whole.
        with timers.phase("metrics"), torch.no_grad():
            emissions = weighted[0][1].detach()
            return Output(losses, *self.criterion.decode(emissions, lengths), emissions)

    def emit(self, batch: Batch, features: Tensor) -> list[tuple[float, Tensor]]:
        """The emissions, then any intermediate ones, each with its share of the loss."""
        if not self.training:
            return self._emit(batch, features)
        if not self._keys_dropout and features.is_cpu:
            with dropout_by_batch():
                return self._emit(batch, features)
        keys = batch.dropout_keys.to(features.device, non_blocking=True)
        with keyed_dropout(keys + self.dropout_seed):
            return self._emit(batch, features)

    def _emit(self, batch: Batch, features: Tensor) -> list[tuple[float, Tensor]]:
        model = self.model
        if isinstance(model, Pretrained) and batch.stage is not Stage.STATES:
            return [(1.0, model(features, batch.lengths, batch.augment)[0])]
        features = batch.augment(features)
        if isinstance(model, Pretrained):
            return [(1.0, model.head(features, batch.lengths))]
        if isinstance(model, Conformer) and model.intermediate_layers and self.training:
            return model.weighted_emissions(features, batch.lengths)
        return [(1.0, model(features, batch.lengths)[0])]

    def output_lengths(self, batch: Batch) -> Tensor:
        """Without those of filler rows."""
        lengths = batch.lengths[: max(len(batch.ids), 1)]
        return lengths if batch.stage is Stage.STATES else self.model.output_lengths(lengths)

    def pack(self, batch: Batch) -> Packed:
        """The host's work on a batch's targets. With `packs_ahead`, a loader worker may do it."""
        targets: Sequence[Tensor] = batch.targets
        lengths = self.output_lengths(batch)
        pairs = zip(targets, lengths.tolist())
        fits = [bool(batch.ids) and self.criterion.fits(target, count) for target, count in pairs]
        if self.packs_ahead:
            targets = self.criterion.pack_batch(targets, for_gpu=self.device.type != "cpu")
        return Packed(targets, lengths, torch.tensor(fits))

    def packed(self, batch: Batch) -> Packed:
        batch.packed = batch.packed or self.pack(batch)
        return batch.packed

    def frame_seconds(self) -> float:
        """The time between frames of emissions, found from the model's own arithmetic."""
        rate = self.frontend.sample_rate
        lengths = torch.tensor([self.frontend.num_frames(rate * each) for each in (60, 660)])
        return 600 / int(self.model.output_lengths(lengths).diff())

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)
