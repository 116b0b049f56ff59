import random

import pytest

from asr.alignment.known_text import known_words
from asr.config import TextConfig
from asr.text import Preprocessor
from asr.text.tokens import TokenTable


def words_of(text, letters="ABCDEFGHIJKLMNOPQRSTUVWXYZ'▁", **settings):
    preprocessor = Preprocessor(
        TokenTable(list(letters)), letters, text_config=TextConfig(**settings)
    )
    return known_words(text, preprocessor)


def test_case_and_punctuation_follow_the_run_and_digits_and_signs_are_marked():
    words = words_of("“Well-known,” he’d say — in 1984. Up 5% & more!")
    assert [(word.text, word.is_spellable) for word in words] == [
        *[(word, True) for word in ("WELL", "KNOWN", "HE'D", "SAY", "IN")],
        *[("1984", False), ("UP", True), ("5%", False), ("&", False), ("MORE", True)],
    ]
    assert [word.text for word in words if word.ends_sentence] == ["1984", "MORE"]


def test_punctuation_that_the_run_writes_stays():
    assert [word.text for word in words_of("Ab, ba; b.", "abA,.▁")] == ["Ab,", "ba", "b."]


@pytest.mark.parametrize(
    ("text", "ends"), [("a b\nc d\n", "BD"), ("a b\nc. d\n\ne", "CD")], ids=["lines", "wrapped"]
)
def test_a_line_is_a_sentence_only_in_a_text_without_stops(text, ends):
    assert "".join(word.text for word in words_of(text) if word.ends_sentence) == ends


def test_a_script_without_spaces_is_cut_into_characters():
    words = words_of("今日は、\n晴れ。", "今日は晴れ")
    assert [word.text for word in words] == list("今日は晴れ")
    assert not any(word.spaced for word in words[1:]) and words[-1].ends_sentence
    mixed = words_of("WE SAY 今日は 晴れ", "WESAY▁今日は晴れ")
    assert [word.text for word in mixed] == ["WE", "SAY", *"今日は晴れ"]
    assert [word.spaced for word in mixed] == [True, True, True, False, False, True, False]


def test_the_originals_add_up_to_the_text():
    rng, parts = random.Random(0), ["ab", "Ba", "7", "-", " ", " ", "\n", ".", "“", "[a b]", "é"]
    for _ in range(200):
        text = f"{''.join(rng.choices(parts, k=12))} a"
        for tags in ("token", "drop"):
            assert "".join(w.original for w in words_of(text, tags=tags)).split() == text.split()
