"""The probability that a word is right, by logistic regression on what its frames show."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

_SUREST = 1e-6  # Nearer to 0 or 1, a probability in float32 is rounding.
_NEWTON_STEPS = 30
_BINS = 10


class Evidence(NamedTuple):
    """The probabilities are natural logarithms."""

    weakest_token: float  # Each token counts by its best frame.
    mean_token: float
    # Of all frames from the word before to the word after. A lost letter or space shows in these.
    weakest_frame: float
    letters: float
    frames: float


class Calibration(NamedTuple):
    bias: float
    coefficients: list[float]

    @classmethod
    def of(cls, bias: float, coefficients: Sequence[float]) -> "Calibration":
        if len(coefficients) != len(Evidence._fields):
            raise ValueError(f"there must be {len(Evidence._fields)} coefficients")
        return cls(float(bias), list(map(float, coefficients)))

    @classmethod
    def fit(cls, evidence: ndarray, is_right: ndarray) -> "Calibration":
        """With a unit Gaussian prior, and Platt's soft targets, so that few errors will do."""
        features = _features(evidence)
        means, scales = features.mean(0), features.std(0) + 1e-3
        inputs = np.column_stack([(features - means) / scales, np.ones(len(features))])
        right, wrong = is_right.sum(), (~is_right).sum()
        targets = np.where(is_right, (right + 1) / (right + 2), 1 / (wrong + 2))
        prior = np.diag([1.0] * len(means) + [0.0])
        weights = np.zeros(len(prior))
        for _ in range(_NEWTON_STEPS):
            found = _sigmoid(inputs @ weights)
            curvature = (inputs.T * (found * (1 - found))) @ inputs + prior
            weights -= np.linalg.solve(curvature, inputs.T @ (found - targets) + prior @ weights)
        coefficients = weights[:-1] / scales
        return cls.of(weights[-1] - coefficients @ means, coefficients.tolist())


def confidences(evidence: Any, calibration: Calibration | None) -> ndarray:
    """For rows of `Evidence`. Uncalibrated, it is the probability of the least certain token."""
    rows = np.asarray(evidence, float).reshape(-1, len(Evidence._fields))
    if not calibration:
        return np.exp(rows[:, 0])
    return _sigmoid(_features(rows) @ calibration.coefficients + calibration.bias)


def quality(found: ndarray, is_right: ndarray) -> dict[str, float | None]:
    """`auc` is the chance that a right word has a higher confidence than a wrong one.

    `nce` is the share of the uncertainty that they remove, and `ece` their mean distance from the
    share of right words, in ten bins. The first two need both right and wrong words.
    """
    bins = np.minimum(found * _BINS, _BINS - 1).astype(int)
    ece = float(np.abs(np.bincount(bins, found - is_right)).sum() / max(len(found), 1))
    right, wrong = found[is_right], np.sort(found[~is_right])
    if not (len(right) and len(wrong)):
        return {"auc": None, "nce": None, "ece": ece}
    below = wrong.searchsorted(right, "left") + wrong.searchsorted(right, "right")
    share = len(right) / len(found)
    entropy = -share * math.log(share) - (1 - share) * math.log(1 - share)
    left = -np.log(np.concatenate([right, 1 - wrong]).clip(_SUREST)).mean()
    return {
        "auc": float(below.mean() / 2 / len(wrong)),
        "nce": float(1 - left / entropy),
        "ece": ece,
    }


def _features(evidence: ndarray) -> ndarray:
    """The probabilities as log odds, and the counts as logarithms."""
    probabilities = np.exp(evidence[:, :3].astype(float)).clip(_SUREST, 1 - _SUREST)
    return np.log(np.column_stack([probabilities / (1 - probabilities), evidence[:, 3:]]))


def _sigmoid(values: ndarray) -> ndarray:
    return 0.5 + 0.5 * np.tanh(values / 2)
