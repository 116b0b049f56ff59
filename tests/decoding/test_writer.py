"""The loops and the times of an attention decoder."""

import itertools

import numpy as np
import pytest

from asr.decoding.attention_times import best_spans, token_frames
from asr.decoding.writer import without_runaway


def test_a_loop_is_cut_after_its_first_copy_whatever_its_period():
    rng = np.random.default_rng(0)
    for period in [1, 2, 3, 7, 8, 9, 30, 60]:
        before, unit = list(range(100, 100 + rng.integers(20))), list(range(period))
        tokens = before + unit * 40
        assert without_runaway(tokens, 1500) == before + unit
    assert without_runaway(list(range(51)), 50) == []


@pytest.mark.parametrize("tokens", [[1, 2] * 10, list(range(20)) * 3, [1] * 31, []])
def test_what_people_repeat_is_no_loop(tokens):
    assert without_runaway(tokens, 1500) == tokens


def test_the_spans_are_the_best_of_all():
    rng = np.random.default_rng(0)
    for _ in range(40):
        gains = rng.normal(size=(count := rng.integers(1, 4), rng.integers(count, 7)))
        edges = itertools.combinations_with_replacement(range(gains.shape[1] + 1), 2 * count)
        allowed = [list(zip(e[::2], e[1::2])) for e in edges if all(np.diff(e)[::2])]
        best = max(
            allowed, key=lambda spans, g=gains: sum(r[a:b].sum() for r, (a, b) in zip(g, spans))
        )
        assert best_spans(gains).tolist() == list(map(list, best))


def test_a_pause_and_a_frame_that_all_tokens_attend_to_belong_to_no_word():
    attention = np.zeros((5, 200))
    attention[:, 30] = 0.4
    for row, (first, last) in enumerate([(50, 60), (60, 66), (66, 160), (150, 160), (160, 200)]):
        attention[row, first:last] = 0.6 / (last - first)
    opening = token_frames(attention, ["▁Sí", "▁no", "▁¿", "Qué"], 190)
    assert opening.starts.tolist() == [50, 60, 150, 150]
    starts, ends, is_unheard = token_frames(attention, ["▁Sí", "▁no", ".", "▁Qué"], 190)
    assert (starts.tolist(), ends.tolist()) == ([50, 60, 60, 150], [60, 66, 66, 160])
    assert not is_unheard and not len(token_frames(attention[:1], [], 190).starts)


def test_a_text_is_unheard_if_all_its_tokens_attend_to_the_same_frames():
    attention = np.random.default_rng(0).dirichlet(np.full(1500, 20), 9)
    assert not token_frames(attention, ["a"] * 8, 300).is_unheard  # An untrained model's.
    attention[:, [40, 1490]] = 1
    assert token_frames(attention / 3, ["a"] * 8, 300).is_unheard
