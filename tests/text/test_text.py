import random

import pytest

from asr.config import DataConfig, TextConfig
from asr.support.errors import InputError
from asr.text import Preprocessor, normalise
from asr.text.counts import ErrorCounts
from asr.text.tokens import TokenTable, read_lexicon, read_tokens

PLAIN = TextConfig()


def preprocessor(characters="", **settings):
    settings = {k: str(v) if k in ("tokens", "lexicon") else v for k, v in settings.items()}
    config = DataConfig(dataset="x", data_path="x", num_features=1, **settings)
    return Preprocessor.from_config(config, characters)


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        (" e\u0301te\u0301\u00a0\tx▁y\n", {}, "été x y"),
        ("ﬁ Ａ", {"unicode_form": "NFKC"}, "fi A"),
        ("Straße ΟΔΟΣ", {"fold_case": True}, "straße οδος"),
        ("Straße ΟΔΟΣ", {"fold_case": True, "version": 1}, "strasse οδοσ"),
        ("“Don’t,” 'well-known' ¿sí? 好。", {"remove_punctuation": True}, "Don't well known sí 好"),
        ("हिन्दी। 5+3", {"remove_punctuation": True}, "हिन्दी 5+3"),
    ],
)
def test_normalisation_is_as_documented_and_settles_at_once(text, settings, expected):
    config = TextConfig.from_stored({"version": 2} | settings)
    assert normalise(text, config) == normalise(expected, config) == expected


def test_rates_are_corpus_totals_with_inner_separators_counted():
    first, second = ErrorCounts(), ErrorCounts()
    first.add_transcript("ab cd", "abcd")
    second.add_transcript("efg", "efg")
    summary = (first + second).summary()
    assert (summary["cer"], summary["wer"]) == (100 / 8, 200 / 3)


def test_graphemes_are_sorted_and_text_comes_back():
    made = preprocessor("ba c", prepend_wordsep=True)
    assert made.tokens == ["a", "b", "c", "▁"]
    assert made.to_index("ab  c").tolist() == [3, 0, 1, 3, 2]
    assert made.to_text([3, 0, 1, 3, 2, 3]) == "ab▁c"


def test_a_target_can_end_with_one_separator(tmp_path):
    made = preprocessor("ab", append_wordsep=True)
    assert made.to_index("ab a").tolist() == [0, 1, 2, 0, 2]
    (tmp_path / "lexicon").write_text("ab a b ▁\n", encoding="utf-8")
    made = preprocessor("ab", append_wordsep=True, lexicon=tmp_path / "lexicon")
    assert made.to_index("ab a").tolist() == [0, 1, 2, 0, 2]


def test_a_word_that_the_lexicon_lacks_is_spelled_by_letters(tmp_path):
    (tmp_path / "tokens").write_text("▁ab\nb\na\n▁\n", encoding="utf-8")
    (tmp_path / "lexicon").write_text("abb ▁ab b\n", encoding="utf-8")
    made = preprocessor(tokens=tmp_path / "tokens", lexicon=tmp_path / "lexicon")
    assert made.to_index("abb ba").tolist() == [0, 1, 3, 1, 2]
    assert (made.unknown("abz"), made.reference("abb abz")) == (["z"], "abb abz")
    assert preprocessor(tokens=tmp_path / "tokens").to_index("a b").tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("name", "size", "start"),
    [
        ("tokens/letters.lst", 28, ["▁", "'", "a"]),
        ("tokens/test.dict", 7, ["a", "b", "c", "d", "è"]),
        ("tokens/alphabet.txt", 28, ["▁", "a"]),
        ("tokens/alphabet_unix.txt", 3, ["a", "b", "c"]),
        ("tokens/alphabet_windows.txt", 3, ["a", "b", "c"]),
        ("tokens/alphabet_macos.txt", 3, ["a", "b", "c"]),
        ("tokens/aishell2.words.txt", 5235, ["<blank>", "<unk>", "'"]),
        ("deepspeech/alphabet.ru", 34, ["▁", "о"]),
    ],
)
def test_other_toolkits_tokens_files(shared, name, size, start):
    tokens = read_tokens(shared / "formats" / name, PLAIN).tokens
    assert (len(tokens), tokens[: len(start)]) == (size, start)


def test_tokens_on_one_line_share_an_index_and_score_alike(shared):
    made = preprocessor(tokens=shared / "formats/tokens/test.dict")
    assert (made.to_index("aáäe").tolist(), made.reference("áe")) == ([0, 0, 0, 4], "aè")


def test_other_toolkits_lexicons(shared, tmp_path):
    formats = shared / "formats"
    made = preprocessor(
        tokens=formats / "tokens/letters.lst", lexicon=formats / "lexicon/words.lst"
    )
    assert len(made.lexicon) == 26_709
    assert "".join(made.spell("you zzq and")) == "you▁zzq▁and▁"
    made.save(tmp_path)
    assert Preprocessor.load(tmp_path).to_index("you zzq").equal(made.to_index("you zzq"))

    def with_its_phones(path):
        phones = {
            p
            for line in path.read_text(encoding="utf-8").splitlines()
            for p in line.split("\t")[-1].split()
        }
        return read_lexicon(path, TokenTable(sorted(phones)), PLAIN)

    lexicon = with_its_phones(formats / "lexicon/english_us_mfa_reduced.dict")
    assert (len(lexicon), lexicon["'d"]) == (199, ["t"])
    with pytest.raises(InputError, match=r"line 1: 'c' stands between"):
        with_its_phones(formats / "lexicon/test_vietnamese_ipa.txt")


@pytest.mark.parametrize(
    ("tokens", "lexicon", "message"),
    [
        ("a\nb\na\n", "a a", "line 3: 'a' is also on line 1"),
        ("a\n", "a a\n\nab a b", "line 3: 'ab' is spelled with 'b'"),
        ("a\n", "a", "line 1: 'a' has no spelling"),
        ("\n", "a a", "holds no tokens"),
    ],
)
def test_faulty_tokens_and_lexicons_are_named(tmp_path, tokens, lexicon, message):
    (tmp_path / "tokens").write_text(tokens, encoding="utf-8")
    (tmp_path / "lexicon").write_text(lexicon, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        preprocessor(tokens=tmp_path / "tokens", lexicon=tmp_path / "lexicon")


def test_a_sentencepiece_model_tokenises_and_samples_from_our_generator(shared, tmp_path):
    path = shared / "formats/tokens/librispeech.train_960_unigram5000.bpemodel"
    preprocessor(tokens=path, subword_sampling=0.2).save(tmp_path)
    made = Preprocessor.load(tmp_path)
    assert made.spell("HELLO WORLD") == ["▁HE", "LL", "O", "▁WORLD"]
    draws = [
        tuple(made.spell("HELLO WORLD", (0.2, random.Random(seed % 10)))) for seed in range(20)
    ]
    assert draws[:10] == draws[10:] and len(set(draws)) > 3
    assert {"".join(draw) for draw in draws} == {"▁HELLO▁WORLD"}
