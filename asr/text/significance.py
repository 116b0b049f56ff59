"""Test whether two systems' error rates on the same utterances differ by more than chance.

A speaker's utterances go wrong together, so a speaker is one block of the bootstrap (Liu and Peng,
2020). With the ten speakers of a usual test set, drawing blocks with replacement finds far too many
differences. So this is a wild bootstrap, which gives each block's difference a random sign and
size. The interval holds the true differences that the same test would not reject.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

# With fewer blocks, no outcome is rare enough to be significant.
FEWEST_BLOCKS = 5

_RESAMPLES = 1999
_LEVEL = 0.05
_WEIGHTS = np.sqrt([0.5, 1, 1.5] * 2) * np.repeat([-1, 1], 3)  # Webb's six, for few blocks.
_DRAWS_AT_ONCE = 2**17
_HALVINGS = 30


class Difference(NamedTuple):
    """A difference is the second error rate minus the first, in percentage points."""

    value: float
    interval: list[float]  # The 95% interval is unbounded where the data cannot bound it.
    p_value: float
    is_significant: bool
    resampled: str  # "speakers" or "utterances"
    blocks: int


def paired_bootstrap(
    first: Sequence[int], second: Sequence[int], lengths: Sequence[int], speakers: Sequence[str]
) -> Difference:
    """Compare two systems from each utterance's errors in both, length and speaker (or "")."""
    by_speaker = len(set(speakers) - {""}) >= FEWEST_BLOCKS
    numbers: dict[object, int] = {}
    blocks = [
        numbers.setdefault(speaker if by_speaker and speaker else position, len(numbers))
        for position, speaker in enumerate(speakers)
    ]
    gains, sizes = np.bincount(blocks, np.subtract(second, first)), np.bincount(blocks, lengths)
    value, p_value_of = gains.sum() / max(sizes.sum(), 1), _p_value_function(gains, sizes)
    p_value, interval = p_value_of(0), [-math.inf, math.inf]
    if len(gains) >= FEWEST_BLOCKS:
        farthest = 1 + 10 * np.abs(gains / sizes.clip(1)).max()
        interval = [_last_accepted(p_value_of, value, value + far) for far in (-farthest, farthest)]
    if (differing := np.count_nonzero(gains)) < FEWEST_BLOCKS:  # No better than a sign test.
        p_value = max(p_value, min(2.0 ** (1 - differing), 1))
        interval = [min(interval[0], 0), max(interval[1], 0)]
    return Difference(
        float(100 * value),
        [round(float(100 * bound), 6) + 0.0 for bound in interval],
        float(p_value),
        bool(p_value <= _LEVEL),
        "speakers" if by_speaker else "utterances",
        len(gains),
    )


def standard_errors_gained(first: Sequence[int], second: Sequence[int]) -> float:
    """Say by how many standard errors the second system is better, paired by utterance."""
    gains = np.subtract(first, second)
    return float(gains.sum() / max(np.linalg.norm(gains), 1))


def shapes_of_draws(resamples: int, size: int) -> Iterator[tuple[int, int]]:
    """Divide a bootstrap's draws [resamples, size] into parts that stay in a processor's cache."""
    rows = _DRAWS_AT_ONCE // (size + 1) + 1
    return ((min(rows, resamples - done), size) for done in range(0, resamples, rows))


def _p_value_function(gains: ndarray, sizes: ndarray) -> Callable[[float], float]:
    """Return a function that gives the p-value of any supposed true difference.

    A block's residual is its gain less that difference times its size. The statistic is the sum of
    the weighted residuals, squared, over the sum of their squares. Both are polynomials in the
    difference, so the weights are drawn once.
    """
    linear = np.column_stack([gains, -sizes])
    quadratic = np.column_stack([gains**2, -2 * gains * sizes, sizes**2])
    rng = np.random.RandomState(0)
    terms = [np.hstack([linear.sum(0), quadratic.sum(0)])]  # The first row is what was observed.
    for shape in shapes_of_draws(_RESAMPLES, len(gains)):
        weights = rng.choice(_WEIGHTS, shape)
        terms.append(np.hstack([weights @ linear, weights**2 @ quadratic]))
    sums, squares = np.hsplit(np.vstack(terms), [2])

    def p_value(difference: float) -> float:
        powers = [1, difference, difference**2]
        statistics = (sums @ powers[:2]) ** 2 / (squares @ powers).clip(1e-12)
        return float(np.mean(statistics >= statistics[0] * (1 - 1e-9)))

    return p_value


def _last_accepted(p_value_of: Callable[[float], float], inside: float, outside: float) -> float:
    if p_value_of(outside) > _LEVEL:
        return math.copysign(math.inf, outside - inside)
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if p_value_of(middle) > _LEVEL else (inside, middle)
    return inside
