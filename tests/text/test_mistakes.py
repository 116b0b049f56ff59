import random

import pytest

from asr.text import mistakes
from asr.text.counts import ErrorCounts


def test_error_counts_equal_jiwers():
    jiwer, rng = pytest.importorskip("jiwer"), random.Random(0)
    for _ in range(500):
        said, heard = (
            " ".join(rng.choices(["a", "bé", "c", "dd"], k=rng.randint(n, 9))) for n in (1, 0)
        )
        theirs, counts = jiwer.process_words(said, heard), ErrorCounts()
        found = mistakes.kinds(mistakes.align(said, heard))
        assert found == {key: getattr(theirs, key) for key in found}
        counts.add_transcript(said, heard)
        assert counts.summary()["wer"] == pytest.approx(100 * theirs.wer)
        assert counts.summary()["cer"] == pytest.approx(100 * jiwer.cer(said, heard))


def test_the_interval_is_the_binomial_one_for_utterances_of_one_word():
    low, high = mistakes.interval([1] * 200 + [0] * 800, [1] * 1000)
    half = 196 * (0.2 * 0.8 / 1000) ** 0.5
    assert (low, high) == pytest.approx((20 - half, 20 + half), abs=0.3)


def test_errors_are_summed_by_speaker_duration_and_confusion():
    keys = ("id", "reference", "hypothesis", "speaker", "seconds")
    rows = [("1", "a b", "a p", "x", 0.5), ("2", "b c d", "p c", "y", 3), ("3", "e", "e", "y", 3.5)]
    found = mistakes.analyse([dict(zip(keys, row)) for row in rows], 5)
    assert {k: v["wer"] for k, v in found["by_speaker"].items()} == {"x": 50, "y": 50}
    assert {k: v["words"] for k, v in found["by_duration"].items()} == {"0-1 s": 2, "2-4 s": 4}
    assert found["confusions"][0] == {"reference": "b", "hypothesis": "p", "count": 2}
    assert [row["id"] for row in found["worst"]] == ["2", "1"]
    assert found["worst"][0]["alignment"] == [("b", "p"), ("c", "c"), ("d", None)]
