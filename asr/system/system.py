"""The model and the criterion as one module, which is what the ranks keep in step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from asr.config import Config
from asr.criteria.base import labels_of
from asr.criteria.consistency import consistency_loss
from asr.criteria.registry import criterion_entry
from asr.data.batching.batch import Batch, Packed
from asr.data.batching.examples import Example
from asr.data.features.frontend import Stage
from asr.distributed.device import compute_dtype
from asr.models.base import LossTerms
from asr.models.dropout import keyed_dropout
from asr.models.registry import model_entry
from asr.system.components import make_frontend
from asr.text import Preprocessor

Phase = Callable[[str], contextlib.AbstractContextManager[object]]  # Times a block under a name.


class Output(NamedTuple):
    losses: Tensor  # [batch], each over its target's length
    terms: dict[str, Tensor]  # [batch] each: the weighted terms that the losses are the sum of
    labels: Tensor  # [batch, frames]: the collapsed best paths
    num_labels: Tensor  # [batch]
    emissions: Tensor  # [batch, frames, classes]


class System(nn.Module):
    dropout_seed: Tensor  # Set for each update. With an utterance's id it seeds its dropout.

    def __init__(self, config: Config, preprocessor: Preprocessor, download: bool = False) -> None:
        super().__init__()
        self.frontend = make_frontend(config)
        self.dtype = torch.float32  # Of the model's products.
        self._precision, self.tf32 = config.optim.precision, config.optim.tf32
        self.register_buffer("dropout_seed", torch.tensor(0), persistent=False)
        self._keys_dropout = config.optim.keyed_dropout or config.optim.compile
        self._consistency_weight = config.data.augment.consistency_weight
        criterion = criterion_entry(config)
        self.packs_ahead = criterion.packs_ahead
        torch.default_generator.manual_seed(config.seed)
        self.criterion = criterion.build(preprocessor)
        num_features, num_classes = config.data.num_features, self.criterion.num_outputs
        model = model_entry(config)
        self.model = model.build(num_features, num_classes, download)
        self._takes_device_lengths = model.is_replayable(self.model)
        self.is_replayable = self._takes_device_lengths and criterion.is_replayable()
        self.seed_update(0)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def place_on(self, device: torch.device) -> Self:
        """Move to this device, and compute there in the config's precision."""
        self.dtype = compute_dtype(self._precision, device)
        return self.to(device)

    def seed_update(self, seed: int) -> None:
        """Seed the dropout and the chunk size of the training passes that follow."""
        self.dropout_seed.fill_(seed)
        if self.model.chunking:
            self.model.chunking.draw(seed)

    def forward(self, batch: Batch, phase: Phase = contextlib.nullcontext) -> Output:
        with phase("features"):
            batch = batch.to(self.device)
            features = batch.features(self.frontend, self.device)
        with phase("model_fwd"), self.autocast():
            weighted = self.emit(batch, features)
        with phase("crit_fwd"):
            terms, lengths = self.loss_terms(batch, weighted), batch.packed.num_frames
            losses = torch.stack(list(terms.values())).sum(0)
        # Decoding belongs in here, where sharded transitions are whole.
        with phase("metrics"), torch.no_grad():
            emissions = weighted["final"][1].detach()[: len(lengths)]
            terms = {name: term.detach() for name, term in terms.items()}
            return Output(losses, terms, *self.criterion.decode(emissions, lengths), emissions)

    def emit(self, batch: Batch, features: Tensor) -> LossTerms:
        keys = None
        if self.training and (self._keys_dropout or not features.is_cpu):
            keys = batch.dropout_keys.to(features.device, non_blocking=True) + self.dropout_seed
        lengths = batch.lengths if self._takes_device_lengths else batch.host_lengths
        with keyed_dropout(keys):
            if batch.stage is Stage.STATES:
                states = batch.augment(features)
                return {"final": (1.0, self.model.emissions_from_states(states, lengths))}
            return self.model.emissions_by_term(features, lengths, batch.augment)

    def loss_terms(self, batch: Batch, weighted: LossTerms) -> dict[str, Tensor]:
        targets, lengths, _ = batch.packed
        terms = {}
        for name, (weight, emissions) in weighted.items():
            views = _views(emissions, batch)
            first, *others = (self.criterion(view, targets, lengths, "none") for view in views)
            terms[name] = weight / len(views) * sum(others, first)
        if batch.num_views == 2:
            first, second = _views(weighted["final"][1], batch)
            _, num_labels = labels_of(self.criterion, targets, first.device)
            divergence = consistency_loss(first, second, lengths) / num_labels
            terms["consistency"] = self._consistency_weight * divergence
        return terms

    def batch_of(self, examples: Sequence[Example], stage: Stage) -> Batch:
        """For a pass that no loader feeds."""
        batch = Batch(examples, self.frontend, stage)
        batch.packed = self.pack(batch)
        return batch

    def output_lengths(self, batch: Batch) -> Tensor:
        """Without those of filler rows."""
        lengths = batch.lengths[: max(len(batch.ids), 1)]
        if batch.stage is Stage.STATES:
            return self.model.lengths_from_states(lengths)
        return self.model.output_lengths(lengths)

    def pack(self, batch: Batch, rounded: bool = False) -> Packed:
        """The host's work on a batch's targets. With `packs_ahead`, a loader worker may do it.

        With `rounded`, the criterion gets the filler rows too, and one of a few widths of target.
        """
        targets: Sequence[Tensor] = batch.targets
        lengths = self.output_lengths(batch)
        pairs = zip(targets, lengths.tolist())
        fits = [bool(batch.ids) and self.criterion.fits(target, count) for target, count in pairs]
        if self.packs_ahead:
            if num_fillers := len(batch.inputs) - len(fits) if rounded else 0:
                targets = [*targets, *[targets[0][:0]] * num_fillers]
                lengths = torch.cat([lengths, lengths.min().expand(num_fillers)])
                fits += [False] * num_fillers
            targets = self.criterion.pack_batch(targets, self.device.type != "cpu", rounded)
        return Packed(targets, lengths, torch.tensor(fits))

    def frame_seconds(self) -> float:
        """The time between frames of emissions, found from the model's own arithmetic."""
        rate = self.frontend.sample_rate
        lengths = torch.tensor([self.frontend.num_frames(rate * seconds) for seconds in (60, 660)])
        return 600 / int(self.model.output_lengths(lengths).diff())

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)


def _views(emissions: Tensor, batch: Batch) -> list[Tensor]:
    """Each view's emissions, without the rows that the criterion does not get."""
    views = emissions.chunk(batch.num_views) if batch.num_views > 1 else [emissions]
    count = len(batch.packed.num_frames)
    return [view[:count] if count < len(view) else view for view in views]
