"""Find when each token is spoken, from the decoder's attention to the frames.

The usual dynamic time warping gives every frame to some token, so a word takes in the pause before
it, and a passage that the decoder skipped. Here a frame may belong to no token.
"""

import numpy as np
from numpy import ndarray

_LEAST_ATTENTION = 0.01  # A token gains by a frame that has more than this share of its attention.
_USUAL_SHARE = 0.3  # A frame's usual attention is what all but this share of the tokens exceed.


def token_frames(attention: ndarray, is_spoken: ndarray) -> tuple[ndarray, ndarray]:
    """Return each token's first frame, and the frame after its last.

    `attention` is [tokens + 1, frames], with the end token's last. There are no more tokens than
    frames. A token that is not spoken, such as a comma, gets the frames of its neighbour.
    """
    rows = np.flatnonzero(is_spoken) if is_spoken.any() else np.arange(len(is_spoken))
    # Heads park their spare attention on a few frames, whichever token they write.
    usual = np.quantile(attention, _USUAL_SHARE, axis=0, method="lower")
    spans = best_spans(attention[rows].astype(float) - usual - _LEAST_ATTENTION)
    owners = (rows.searchsorted(np.arange(len(is_spoken)), "right") - 1).clip(min=0)
    return spans[owners, 0], spans[owners, 1]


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
