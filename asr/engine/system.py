"""The model and the criterion as one module, which is what the ranks keep in step."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr.config import Config
from asr.data.batch import Batch
from asr.engine.components import make_criterion, make_frontend, make_model
from asr.engine.timers import Timers
from asr.models import Conformer
from asr.models.pretrained import Pretrained
from asr.text import Preprocessor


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
        torch.default_generator.manual_seed(config.seed)
        self.criterion = make_criterion(config, preprocessor)
        self.model = make_model(config, self.criterion.num_outputs, download)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def forward(self, batch: Batch, timers: Timers) -> Output:
        with timers.phase("features"):
            features = batch.features(self.frontend, self.device)
        with timers.phase("model_fwd"), self._autocast():
            weighted = self.emit(batch, features)
        with timers.phase("crit_fwd"):
            targets, lengths = batch.targets, self.output_lengths(batch)
            losses = torch.stack(
                [share * self.criterion(each, targets, lengths, "none") for share, each in weighted]
            ).sum(0)
        # Decoding belongs in here, where sharded transitions are whole.
        with timers.phase("metrics"), torch.no_grad():
            emissions = weighted[0][1].detach()
            return Output(losses, *self.criterion.decode(emissions, lengths), emissions)

    def emit(self, batch: Batch, features: Tensor) -> list[tuple[float, Tensor]]:
        """The emissions, then any intermediate ones, each with its share of the loss."""
        model = self.model
        if isinstance(model, Pretrained) and not self._is_encoded(batch):
            return [(1.0, model(features, batch.lengths, batch.augment)[0])]
        features = batch.augment(features)
        if isinstance(model, Pretrained):
            return [(1.0, model.head(features, batch.lengths))]
        if isinstance(model, Conformer) and model.intermediate_layers and self.training:
            return model.weighted_emissions(features, batch.lengths)
        return [(1.0, model(features, batch.lengths)[0])]

    def output_lengths(self, batch: Batch) -> Tensor:
        is_encoded = self._is_encoded(batch)
        return batch.lengths if is_encoded else self.model.output_lengths(batch.lengths)

    def frame_seconds(self) -> float:
        """The time between frames of emissions, found from the model's own arithmetic."""
        rate = self.frontend.sample_rate
        lengths = torch.tensor([self.frontend.num_frames(rate * each) for each in (60, 660)])
        return 600 / int(self.model.output_lengths(lengths).diff())

    def fits(self, batch: Batch) -> list[bool]:
        """Whether each row counts in the loss: it is no dummy, and its target fits its frames."""
        pairs = zip(batch.targets, self.output_lengths(batch).tolist())
        return [bool(batch.ids) and self.criterion.fits(target, count) for target, count in pairs]

    def _is_encoded(self, batch: Batch) -> bool:
        """Whether the batch holds a frozen encoder's cached outputs, rather than its audio."""
        return isinstance(self.model, Pretrained) and batch.inputs.shape[2:] not in ((), (1,))

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)
