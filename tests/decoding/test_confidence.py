import numpy as np
import pytest

from asr.decoding.confidence import Calibration, confidences, quality
from asr.decoding.paths import Labels
from asr.decoding.words import words_of


def overconfident(seed, count):
    """Words that are right less often than their tokens' probabilities say."""
    rng = np.random.default_rng(seed)
    odds, letters = rng.normal(5, 3, count), rng.integers(1, 12, count)
    weakest = -np.logaddexp(0, -odds)
    evidence = np.column_stack([weakest, weakest / letters, weakest, letters, 2 * letters])
    chances = 1 / (1 + np.exp(-(0.5 * odds - np.log(letters))))
    return evidence, rng.random(count) < chances, chances


def test_calibration_recovers_the_true_chances_of_new_words():
    calibration = Calibration.fit(*overconfident(0, 5000)[:2])
    evidence, is_right, chances = overconfident(1, 5000)
    found = confidences(evidence, calibration)
    after, before = quality(found, is_right), quality(confidences(evidence, None), is_right)
    assert np.abs(found - chances).mean() < 0.02 and after["ece"] < 0.03 < 0.2 < before["ece"]
    assert after["nce"] > 0 > before["nce"] and after["auc"] > before["auc"]


@pytest.mark.parametrize("count", [1, 3, 2000])
@pytest.mark.parametrize("are_right", [False, True])
def test_words_that_are_all_right_or_all_wrong_give_no_certainty(count, are_right):
    evidence, is_right = overconfident(0, count)[0], np.full(count, are_right)
    found = confidences(evidence, Calibration.fit(evidence, is_right))
    expected = (count * are_right + 1) / (count + 2)
    assert found == pytest.approx(expected, abs=1e-3) and quality(found, is_right)["auc"] is None


def test_the_measures_are_those_of_their_definitions():
    found, is_right = np.array([0.95, 0.65, 0.65, 0.25]), np.array([True, True, False, False])
    nce = 1 + np.log2([0.95, 0.65, 0.35, 0.75]).mean()
    expected = {"auc": 3.5 / 4, "nce": nce, "ece": (0.05 + 0.3 + 0.25) / 4}
    assert quality(found, is_right) == pytest.approx(expected)


def test_a_doubtful_blank_or_space_counts_against_the_words_beside_it():
    path, on_path = [0, 3, 1, 2, 0, 2, 1], [0.9, 0.5, 0.8, 0.99, 0.99, 0.6, 0.7]
    labels = Labels(["a", "b", "▁"], 3)
    words = words_of(labels.hypothesis(np.array(path), np.log(on_path)), labels.tokens)
    found = np.array([word.evidence for word in words])
    np.testing.assert_allclose(np.exp(found[:, [0, 2]]), [[0.8, 0.5], [0.99, 0.6], [0.7, 0.6]])
    assert found[:, 3:].tolist() == [[2, 3], [1, 1], [1, 1]]
