"""A model, a criterion, a metric and a callback of your own. plugins.yaml trains with all four."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from asr import Callback, Trainer, Validation
from asr.criteria import CTC
from asr.models import Model


class ConvNet(Model):
    """It is given the numbers of features and classes, then the keys of `model`."""

    def __init__(
        self, num_features: int, num_classes: int, width: int = 128, depth: int = 4
    ) -> None:
        super().__init__()
        self.subsample = nn.Conv1d(num_features, width, 9, stride=4, padding=4)
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 7, padding=3) for _ in range(depth))
        self.linear = nn.Linear(width, num_classes)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert lengths is not None
        hidden, lengths = self.subsample(features), self.output_lengths(lengths)
        for conv in self.convs:
            # A convolution must not see the padding, or an utterance would depend on its batch.
            hidden = hidden + conv(hidden.relu().masked_fill(_padding(hidden.mT, lengths).mT, 0))
        return self.linear(hidden.relu().mT), lengths

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return (lengths + 3) // 4


class SmoothedCTC(CTC):
    """CTC with a reward for entropy. It is given the number of tokens, then `criterion`'s keys."""

    def __init__(self, num_tokens: int, smoothing: float = 0.05) -> None:
        super().__init__(blank=num_tokens)
        self.num_outputs, self.smoothing = num_tokens + 1, smoothing

    def loss(self, emissions: Tensor, labels: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
        assert lengths is not None
        log_probs = emissions.float().log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).masked_fill(_padding(emissions, lengths), 0)
        return super().loss(emissions, labels, lengths) - self.smoothing * entropy.sum((1, 2))


class SentenceAccuracy:
    """It is called with all of a split's transcripts. A plain function would do as well."""

    def __call__(self, references: list[str], hypotheses: list[str]) -> float:
        return 100 * sum(a == b for a, b in zip(references, hypotheses)) / len(references)


class GoodEnough(Callback):
    """Ends the run once the validation WER is this low."""

    def __init__(self, wer: float) -> None:
        self.wer = wer

    def on_validation(self, trainer: Trainer, validation: Validation) -> None:
        if all(scores["wer"] <= self.wer for scores in validation.scores.values()):
            trainer.request_finish()
            if trainer.rank == 0:
                print(f"Good enough after {trainer.progress.updates} updates.")


def _padding(hidden: Tensor, lengths: Tensor) -> Tensor:
    """[batch, frames, 1], for [batch, frames, channels]."""
    frames = torch.arange(hidden.shape[1], device=hidden.device)
    return (frames >= lengths.to(hidden.device, non_blocking=True)[:, None])[..., None]
