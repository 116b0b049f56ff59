"""The windows of a recording, and the frames at which they are joined."""

import itertools

import numpy as np
import pytest

from asr.decoding.paths import Labels
from asr.decoding.words import WordFinder, words_of
from asr.inference.review import join_frame
from asr.inference.sources import Grid
from tests.helpers import passage_of

LABELS = Labels("▁ab", silent=3)
FIND_WORDS = WordFinder(LABELS.tokens)


def passage(text, first_frame=0, doubtful=()):
    path = np.array(["▁ab_".index(letter) for letter in text])
    on_path = np.log([0.4 if frame in doubtful else 0.99 for frame in range(len(path))])
    return passage_of(LABELS, path, on_path, first_frame)


@pytest.mark.parametrize("seed", range(20))
def test_windows_hold_every_sample_however_the_recording_arrives(seed):
    rng = np.random.default_rng(seed)
    grid = Grid(int(rng.choice([1000, 1103])), rng.choice([0.02, 0.06, 1 / 37]), rng.uniform(4, 40))
    size = grid.window_samples
    length = int(
        rng.choice([1, size, size + 1, grid.start_of(2) + size, rng.integers(1, 9 * size)])
    )
    samples = np.arange(length, dtype=np.float32)
    windows = list(grid.cut(np.split(samples, np.sort(rng.integers(0, length + 1, 30)))))
    assert windows[0].samples[0] == 0 and windows[-1].samples[-1] == length - 1
    assert [window.is_last for window in windows] == [False] * (len(windows) - 1) + [True]
    assert windows[0].is_whole == (length <= size)
    for window in windows:
        start = grid.sample_at(window.first_frame)
        np.testing.assert_array_equal(window.samples, samples[start : start + size])
    for before, after in itertools.pairwise(windows):
        overlap = before.samples[-1] + 1 - after.samples[0]
        assert overlap >= grid.sample_at(grid.overlap_frames) - 1 > grid.sample_rate
        assert after.samples[-1] > before.samples[-1]


def test_cutting_holds_only_about_one_window():
    taken = []

    def blocks():
        for second in range(300):
            taken.append(second)
            yield np.zeros(1000, np.float32)

    for window in Grid(1000, 0.04, 10).cut(blocks()):
        assert len(taken) <= window.first_frame * 0.04 + 11


@pytest.mark.parametrize(
    ("earlier", "later", "doubtful", "allowed"),
    [
        ("ab▁ab_▁___ab▁ab_", "ab▁ab_▁___ab▁ab_", (), range(6, 11)),
        ("b▁_a______b▁_aba", "b▁_a______b▁_aba", (), range(11, 14)),
        ("b▁______▁ab▁__ab", "b▁__ab__▁ab▁__ab", (), [1, 2, 3, 4, 6, 7, 8, 9, 11, 12, 13, 14]),
        ("ab▁____ab▁____ab", "ab▁____ab▁____ab", range(2, 7), range(10, 15)),
        ("abababababababab", "abababababababab", (), range(17)),
    ],
    ids=["the longest pause", "not inside a word", "in both", "the surer", "no pause at all"],
)
def test_windows_are_joined_in_a_pause_between_words(earlier, later, doubtful, allowed):
    first = passage("a▁" * 50 + earlier, 0, [100 + frame for frame in doubtful])
    frame = join_frame([first], [passage(later + "▁b", 100)], range(100, 116), FIND_WORDS)
    assert frame - 100 in allowed


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "labels",
    [Labels("▁ab", 3), Labels(["▁a", "b", "▁", "▁ba", "天"], 5), Labels("a▁b", None)],
    ids=["letters", "pieces", "no blank"],
)
def test_the_quick_search_for_words_agrees_with_spelling_them(labels, seed):
    rng = np.random.default_rng(seed)
    path = rng.integers(0, len(labels.tokens) + (labels.silent is not None), 40).repeat(2)
    on_path = np.log(rng.uniform(0.1, 1, len(path)))
    spans, confidences = WordFinder(labels.tokens)(labels.hypothesis(path, on_path))
    words = words_of(labels.hypothesis(path, on_path), labels.tokens)
    assert spans.tolist() == [[word.start, word.end] for word in words]
    np.testing.assert_allclose(np.log(confidences), [w.evidence.weakest_token for w in words])
