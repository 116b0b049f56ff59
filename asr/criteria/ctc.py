"""Connectionist temporal classification (Graves et al., 2006)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.criteria.base import Criterion, checked_lengths, padded_targets
from asr.criteria.kernels import backend_for


def ctc_loss(
    logits: Tensor, targets: Sequence[Tensor], lengths: Tensor | None = None, blank: int = -1
) -> Tensor:
    """Return the negative log-probability of each target, [batch].

    `logits` is [batch, frames, classes] and gets its log-softmax here. A target that cannot fit
    its frames has loss `inf` and zero gradient.
    """
    lengths = checked_lengths(logits, lengths)
    blank = _blank_index(blank, logits)
    labels, counts = padded_targets(logits, targets, blank)
    return backend_for("ctc", logits, labels.shape[1]).ctc(logits, labels, counts, lengths, blank)


class CTC(Criterion):
    """The CTC criterion. With `use_pt`, it takes the loss from PyTorch's own kernel."""

    def __init__(self, blank: int = -1, use_pt: bool = False) -> None:
        super().__init__()
        self.blank = blank
        self.use_pt = use_pt
        self.silent = blank

    def loss(self, emissions: Tensor, labels: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
        if not self.use_pt:
            return ctc_loss(emissions, labels, lengths, self.blank)
        lengths = checked_lengths(emissions, lengths)
        blank = _blank_index(self.blank, emissions)
        padded, counts = padded_targets(emissions, labels, blank)
        log_probs = emissions.float().log_softmax(-1).transpose(0, 1)
        # zero_infinity gives a target that does not fit its zero gradient; its inf is put back.
        losses = F.ctc_loss(log_probs, padded, lengths, counts, blank, "none", zero_infinity=True)
        follows = torch.arange(1, padded.shape[1], device=padded.device) < counts[:, None]
        repeats = (follows & (padded[:, 1:] == padded[:, :-1])).sum(1)
        return losses.masked_fill(counts + repeats > lengths, torch.inf)

    def best_paths(self, emissions: Tensor, lengths: Tensor) -> Tensor:
        _blank_index(self.blank, emissions)
        return emissions.detach().argmax(-1)

    def min_frames(self, target: Tensor) -> int:
        tokens = target.tolist()
        # A blank must stand between equal neighbours.
        return len(tokens) + sum(a == b for a, b in zip(tokens, tokens[1:]))  # noqa: RUF007


def _blank_index(blank: int, emissions: Tensor) -> int:
    classes = emissions.shape[-1]
    if not -classes <= blank < classes:
        raise ValueError(f"The blank is class {blank}, but the emissions have {classes} classes.")
    return blank % classes
