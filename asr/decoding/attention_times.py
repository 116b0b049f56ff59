"""Find when each token is spoken, from the decoder's attention to the frames.

The usual dynamic time warping gives every frame to some token, so a word takes in the pause before
it, and a passage that the decoder skipped. Here a frame may belong to no token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.text.normalise import WORDSEP, is_punctuation

_LEAST_ATTENTION = 0.01  # A token gains by a frame that has more than this share of its attention.
_USUAL_SHARE = 0.3  # A frame's usual attention is what all but this share of the tokens exceed.
# A spoken token has a fifth to a half of its attention on its own frames, even under noise. An
# invented one has a hundredth, and parks the rest on frames that get many times the mean.
_LEAST_HEARD, _PARKED = 0.08, 10


class TokenFrames(NamedTuple):
    starts: ndarray
    ends: ndarray  # The frame after each token's last.
    is_unheard: bool  # True if the tokens have no frames of their own, as in an invented text.


def token_frames(attention: ndarray, tokens: Sequence[str], num_frames: int) -> TokenFrames:
    """Place the tokens in the first `num_frames` frames, of which there is one for each at least.

    `attention` is [tokens + 1, the window's frames], with the end token's last. A token that is
    not spoken gets the frames of the one before it, or after a space those of the next.
    """
    is_spoken = [not all(map(is_punctuation, token.replace(WORDSEP, ""))) for token in tokens]
    rows = np.flatnonzero(is_spoken) if any(is_spoken) else np.arange(len(tokens))
    # Heads park their spare attention on a few frames, whichever token they write.
    usual = np.quantile(attention, _USUAL_SHARE, axis=0, method="lower")
    own = (attention[rows].astype(float) - usual)[:, :num_frames]
    spans = best_spans(own - _LEAST_ATTENTION)
    heard = sum(row[first:last].sum() for row, (first, last) in zip(own, spans))
    is_unheard = heard < _LEAST_HEARD * len(rows) and usual.max() > _PARKED * attention.mean()
    before = rows.searchsorted(np.arange(len(tokens)), "right") - 1
    opens = [token.startswith(WORDSEP) and not spoken for token, spoken in zip(tokens, is_spoken)]
    owners = np.maximum.accumulate(before + np.array(opens, int)).clip(0, len(rows) - 1)
    return TokenFrames(spans[owners, 0], spans[owners, 1], bool(is_unheard))


def best_spans(gains: ndarray) -> ndarray:
    """Give each row of [tokens, frames] a span, in order and without overlap, for the most gain."""
    best, tables = np.zeros(gains.shape[1] + 1), []  # The most that the frames before each give.
    for row in gains:
        sums = np.r_[0, row.cumsum()]
        by_start = best - sums
        by_end = np.r_[-np.inf, sums[1:] + np.maximum.accumulate(by_start)[:-1]]
        best = np.maximum.accumulate(by_end)
        tables.append((by_start, by_end))
    spans, start = [], gains.shape[1]
    for by_start, by_end in reversed(tables):
        end = int(by_end[: start + 1].argmax())
        spans.append((start := int(by_start[:end].argmax()), end))
    return np.array(spans[::-1], int).reshape(-1, 2)
