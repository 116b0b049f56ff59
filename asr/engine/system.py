"""The model and the criterion as one module, which is what the ranks keep in step."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr.config import Config
from asr.criteria import ASG, CTC, Criterion
from asr.data.batch import Batch
from asr.data.features import LogMel
from asr.engine.timers import Timers
from asr.models import RNN, TDS, Model, TDS2d

_MODELS: dict[str, Any] = {"tds": TDS, "tds2d": TDS2d, "rnn": RNN}


class Output(NamedTuple):
    losses: Tensor  # [batch], each over its target's length
    labels: Tensor  # [batch, frames]: the collapsed best paths
    num_labels: Tensor  # [batch]


class System(nn.Module):
    def __init__(self, config: Config, num_tokens: int) -> None:
        super().__init__()
        self.frontend = LogMel(config.data.num_features, config.data.sample_rate)
        self.dtype = torch.float32  # Of the model's products.
        self.criterion: Criterion
        if config.criterion_type == "asg":
            self.criterion = ASG(num_tokens, **config.criterion)
            classes = self.criterion.num_outputs
        else:
            self.criterion = CTC(blank=num_tokens, **config.criterion)
            classes = num_tokens + 1
        torch.manual_seed(config.seed)
        self.model: Model = _MODELS[config.model_type](
            config.data.num_features, classes, **config.model
        )

    def forward(self, batch: Batch, timers: Timers) -> Output:
        device = self.frontend.window.device
        with timers.phase("features"):
            features = batch.features(self.frontend, device)
        with timers.phase("model_fwd"), self._autocast(device):
            emissions, lengths = self.model(features, batch.lengths)
        with timers.phase("crit_fwd"):
            losses = self.criterion(emissions, batch.targets, lengths, reduction="none")
        # Decoding belongs in here, where sharded transitions are whole.
        with timers.phase("metrics"), torch.no_grad():
            return Output(losses, *self.criterion.decode(emissions, lengths))

    def fits(self, batch: Batch) -> list[bool]:
        """Whether each row counts in the loss: it is no dummy, and its target fits its frames."""
        frames = self.model.output_lengths(batch.lengths).tolist()
        pairs = zip(batch.targets, frames)
        return [bool(batch.ids) and self.criterion.fits(target, count) for target, count in pairs]

    def _autocast(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self.dtype)
