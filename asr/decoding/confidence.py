"""Estimate the probability that a word is right, by logistic regression on its frames' scores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

_EPSILON = 1e-6  # Nearer to 0 or 1, a probability in float32 is rounding.
_NEWTON_STEPS = 30
_BINS = 10


class Evidence(NamedTuple):
    """A word's confidence is computed from this evidence. Probabilities are natural logarithms."""

    weakest_token: float  # Each token counts by its best frame.
    mean_token: float
    # This spans all frames between the neighbouring words, where a lost letter or space shows.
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
        """Fit with a unit Gaussian prior and Platt's soft targets, so that few errors suffice."""
        features = _features(evidence)
        means, scales = features.mean(0), features.std(0) + 1e-3
        inputs = np.column_stack([(features - means) / scales, np.ones(len(features))])
        right, wrong = is_right.sum(), (~is_right).sum()
        targets = np.where(is_right, (right + 1) / (right + 2), 1 / (wrong + 2))
        prior = np.diag([1.0] * len(means) + [0.0])
        weights = np.zeros(len(prior))
        for _ in range(_NEWTON_STEPS):
            predicted = _sigmoid(inputs @ weights)
            curvature = (inputs.T * (predicted * (1 - predicted))) @ inputs + prior
            gradient = inputs.T @ (predicted - targets) + prior @ weights
            weights -= np.linalg.solve(curvature, gradient)
        coefficients = weights[:-1] / scales
        return cls.of(weights[-1] - coefficients @ means, coefficients.tolist())


def confidences(evidence: Any, calibration: Calibration | None) -> ndarray:
    """Return each `Evidence` row's confidence: uncalibrated, its weakest token's probability."""
    rows = np.asarray(evidence, float).reshape(-1, len(Evidence._fields))
    if not calibration:
        return np.exp(rows[:, 0])
    return _sigmoid(_features(rows) @ calibration.coefficients + calibration.bias)


def quality(predicted: ndarray, is_right: ndarray) -> dict[str, float | None]:
    """Measure how well the confidences in `predicted` tell right words from wrong ones.

    `auc` is the chance that a right word has a higher confidence than a wrong one. `nce` is the
    share of the uncertainty that the confidences remove. Both need right and wrong words. `ece` is
    the confidences' mean distance from the share of right words, in ten bins.
    """
    bins = np.minimum(predicted * _BINS, _BINS - 1).astype(int)
    ece = float(np.abs(np.bincount(bins, predicted - is_right)).sum() / max(len(predicted), 1))
    right, wrong = predicted[is_right], np.sort(predicted[~is_right])
    if not (len(right) and len(wrong)):
        return {"auc": None, "nce": None, "ece": ece}
    below = wrong.searchsorted(right, "left") + wrong.searchsorted(right, "right")
    share = len(right) / len(predicted)
    entropy = -share * math.log(share) - (1 - share) * math.log(1 - share)
    cross_entropy = -np.log(np.concatenate([right, 1 - wrong]).clip(_EPSILON)).mean()
    return {
        "auc": float(below.mean() / 2 / len(wrong)),
        "nce": float(1 - cross_entropy / entropy),
        "ece": ece,
    }


def _features(evidence: ndarray) -> ndarray:
    """Convert the probabilities to log odds, and the counts to logarithms."""
    probabilities = np.exp(evidence[:, :3].astype(float)).clip(_EPSILON, 1 - _EPSILON)
    return np.log(np.column_stack([probabilities / (1 - probabilities), evidence[:, 3:]]))


def _sigmoid(values: ndarray) -> ndarray:
    return 0.5 + 0.5 * np.tanh(values / 2)
