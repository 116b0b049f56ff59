import collections
import gzip
import math
import os
import random

import numpy as np
import pytest

from asr.decoding.lm import counting, loading
from asr.decoding.lm.arpa import as_arpa
from asr.decoding.lm.estimate import estimate
from asr.decoding.lm.loading import open_lm
from asr.decoding.lm.ngrams import END, push_history, score_after
from asr.decoding.matching import match_vocabulary
from asr.support.errors import InputError
from asr.text import Preprocessor
from asr.text.tokens import TokenTable
from tests.helpers import ROOT, write_text

LETTERS = list("abcdefghijklmnopqrstuvwxyz▁")
PREPROCESSOR = Preprocessor(TokenTable(LETTERS), LETTERS)


def sentences(seed=0, count=300):
    rng = random.Random(seed)
    words = [a + b for a in "abcdefgh" for b in "xyzw"]
    weights = [1 / rank for rank in range(1, 33)]
    return [" ".join(rng.choices(words, weights, k=rng.randint(0, 6))) for _ in range(count)]


def sentence_scores(lm, words):
    """The score of each word, and then of the sentence's end, by the search's own kernels."""
    history, scores = lm.history(), []
    for word in [*words, END]:
        number = lm.numbers.get(word, lm.arrays.unknown)
        scores.append(score_after(lm.arrays, history, number))
        push_history(history, number)
    return np.array(scores)


def score(lm, text):
    return sentence_scores(lm, text.split()).sum()


def estimated(*texts, order=3, validation=(), **options):
    words = [map(str.split, text) for text in texts]
    return estimate(words, order, validation=map(str.split, validation), **options)


def saved(model, path):
    return write_text(path, "".join(as_arpa(model)))


def matched(lm, counts, segmented=True):
    return match_vocabulary(lm, "lm", PREPROCESSOR, counts, closed=False, segmented=segmented)


def kenlm_scorer(path, names):
    kenlm = pytest.importorskip("flashlight.lib.text.decoder.kenlm")
    words = [*dict.fromkeys([*names, "unseen"])]
    model = kenlm.KenLM(
        str(path), pytest.importorskip("flashlight.lib.text.dictionary").Dictionary(words)
    )

    def scores(text):
        state, found = model.start(False), []
        for word in [*text.split(), "</s>"]:
            state, own = model.score(state, words.index(word))
            found.append(own * math.log(10))
        return found

    return scores


@pytest.fixture
def arpa(tmp_path):
    return saved(estimated(sentences()), tmp_path / "lm.arpa")


OTHERS = [text.replace("x", "q") for text in sentences(3, 40)]
TEXTS = {"many": [sentences()], "one": [["ax"]], "mixed": [sentences(), OTHERS]}


@pytest.mark.parametrize("prune", [[0], [0, 1], [3, 3, 5]])
@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("texts", TEXTS)
def test_every_context_s_probabilities_sum_to_one(tmp_path, order, texts, prune):
    lm = open_lm(saved(estimated(*TEXTS[texts], order=order, prune=prune), tmp_path / "lm"))
    for text in sentences(1, 6) + OTHERS[:2]:
        for size in range(len(text.split())):
            before = text.split()[:size]
            words = [*lm.words, "</s>", "<unk>"]
            chances = [math.exp(sentence_scores(lm, [*before, word])[-2]) for word in words]
            assert sum(chances) == pytest.approx(1, abs=1e-4) and min(chances) > 0


@pytest.mark.parametrize("prune", [[0], [3, 3]])
@pytest.mark.parametrize("texts", ["many", "mixed"])
def test_the_perplexity_is_that_of_the_file(tmp_path, texts, prune):
    validation = [*sentences(4, 60), "ax new ay", *OTHERS[:5]]
    model = estimated(*TEXTS[texts], prune=prune, validation=validation)
    lm = open_lm(saved(model, tmp_path / "lm"))
    words = np.array([word for text in validation for word in [*text.split(), "</s>"]])
    scores = np.concatenate([sentence_scores(lm, text.split()) for text in validation])
    is_known = np.isin(words, lm.names)
    expected = math.exp(-scores[is_known].mean()), len(words) - len(validation), (~is_known).sum()
    assert model.fit == pytest.approx(expected, rel=1e-4) and model.fit.unknown


def test_validation_and_the_size_of_a_block_leave_the_model_alone(arpa, tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "_BLOCK", 7)
    again = estimated(sentences()[::-1], validation=["new ax ax hw hw"])
    assert saved(again, tmp_path / "again").read_bytes() == arpa.read_bytes()


def test_pruning_keeps_what_was_seen_often_enough():
    padded = [["<s>", *text.split(), "</s>"] for text in sentences()]
    seen = [
        collections.Counter(
            ngram for row in padded for ngram in zip(*(row[n:] for n in range(size)))
        )
        for size in (2, 3)
    ]
    expected = [sum(n > least for n in own.values()) for own, least in zip(seen, (1, 2))]
    assert estimated(sentences(), prune=[0, 1, 2]).sizes == [35, *expected]


def test_a_mix_has_the_weight_that_suits_validation():
    def mix(validation, weight=None):
        return estimated(sentences(), OTHERS, validation=validation, weight=weight)

    validation = sentences(5, 40) + [text.replace("x", "q") for text in sentences(6, 40)]
    best = mix(validation)
    assert all(best.fit.perplexity < mix(validation, w).fit.perplexity for w in (0.05, 0.95))
    assert mix(OTHERS).weight < best.weight < mix(sentences()).weight and mix([]).weight == 0.5


@pytest.mark.parametrize("prune", [[0], [0, 1, 1]])
@pytest.mark.parametrize("order", [2, 3, 5])
def test_kenlm_reads_our_model_and_scores_as_we_do(tmp_path, order, prune):
    path = saved(estimated(sentences(), OTHERS, order=order, prune=prune), tmp_path / "lm")
    ours = open_lm(path)
    theirs = kenlm_scorer(path, ours.names)
    for text in [*sentences(2, 50), *sentences()[:20], "ax <unk> ay", "ax unseen ay ax"]:
        np.testing.assert_allclose(sentence_scores(ours, text.split()), theirs(text), atol=1e-5)


def test_so_it_does_where_pruning_left_an_ngram_without_its_end(tmp_path):
    path = write_text(
        tmp_path / "lm",
        "\\data\\\nngram 1=5\nngram 2=2\nngram 3=1\n\n\\1-grams:\n-2\t<unk>\n-99\t<s>\t-0.5\n"
        "-1\t</s>\n-0.4\ta\t-0.3\n-0.6\tb\t-0.2\n\n\\2-grams:\n-0.2\t<s> a\t-0.1\n-0.7\tb a\n\n"
        "\\3-grams:\n-0.05\t<s> a b\n\n\\end\\\n",
    )
    assert sentence_scores(open_lm(path), ["a", "b"]) / math.log(10) == pytest.approx(
        [-0.2, -0.05, -1.2]
    )


def test_a_kenlm_binary_scores_as_its_text_does(arpa):
    """The fixture is `build_binary trie` of the model that `arpa` writes."""
    ours, binary = open_lm(arpa), open_lm(ROOT / "tests/fixtures/trigram.kenlm")
    assert sorted(binary.words) == ours.words
    for text in sentences(2, 50):
        assert score(binary, text) == pytest.approx(score(ours, text), abs=1e-4)


# KenLM's `build_binary` made each of `estimated(sentences(count=40), order=4)`, with the flags in
# its name. The last is of that model without <unk>.
BINARIES = ["probing", "probing-r", "trie-q5-b3", "trie-a22", "trie-a2-q8", "probing-without-unk"]


@pytest.mark.parametrize("name", BINARIES)
def test_every_kind_of_binary_scores_as_in_kenlm_and_damage_is_explained(tmp_path, name):
    path = ROOT / f"tests/fixtures/kenlm/{name}.bin"
    content, rng = path.read_bytes(), random.Random(0)
    for size in [40, 100, 130, *rng.sample(range(130, len(content)), 20)]:
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises(InputError, match="cut short"):
            open_lm(tmp_path / "cut")
    ours = open_lm(path)
    theirs = kenlm_scorer(path, ours.names)
    for text in sentences(count=40) + sentences(2, 50):
        text = " ".join(word for word in text.split() if word in ours.words)
        np.testing.assert_allclose(sentence_scores(ours, text.split()), theirs(text), atol=1e-5)


def test_a_large_model_is_mapped_from_the_cache_until_its_file_changes(arpa, tmp_path, monkeypatch):
    expected = score(open_lm(arpa), "ax bz")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(loading, "_CACHED_BYTES", 0)
    open_lm(arpa)
    with monkeypatch.context() as patch:
        patch.delattr(loading, "read_arpa")
        again = open_lm(arpa)
    assert isinstance(again.arrays.longer.base, np.memmap) and score(again, "ax bz") == expected
    del again
    os.truncate(next(tmp_path.glob("asr/lm/*/longer.npy")), 200)
    assert score(open_lm(arpa), "ax bz") == expected
    saved(estimated(OTHERS), arpa)
    assert "aq" in open_lm(arpa).words


def test_an4s_own_model_loads_as_it_is(shared):
    lm = open_lm(shared / "an4/etc/an4.lm")
    assert matched(lm, {"yes": 3, "zero": 1}).num_words == len(lm.words)
    assert sentence_scores(lm, ["YES"])[0] == pytest.approx(-2.0253 * math.log(10))


@pytest.mark.parametrize(
    ("text", "segmented", "is_of_words"),
    [
        ("yes no", True, True),
        (" ".join(["yes no ▁stray", *(f"a{letter}" for letter in LETTERS[:-1])]), True, True),
        ("Y E S | N O", True, False),
        ("y e s <space> n o", True, False),
        ("y e s n o", True, False),
        ("▁y es ▁no", True, False),
        ("ye s n o", False, False),
    ],
)
def test_a_models_units_are_told_from_its_entries(tmp_path, text, segmented, is_of_words):
    lm = open_lm(saved(estimated([text]), tmp_path / "lm"))
    tables = matched(lm, {"yes": 2, "no": 1}, segmented).tables
    assert (tables.scores_words, tables.scores_units) == (is_of_words, not is_of_words)
    assert tables.cuts.has_separator == (not is_of_words and any(mark in text for mark in "|<▁"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\t", "  ").encode("utf-8-sig"),
        lambda text: ("Made by hand, see \\data\\ below\n" + text.replace("<s>", "<S>")).encode(),
    ],
)
def test_a_model_as_people_save_it_scores_alike(arpa, tmp_path, save):
    (tmp_path / "other").write_bytes(save(arpa.read_text(encoding="utf-8")))
    assert score(open_lm(tmp_path / "other"), "ax bz") == score(open_lm(arpa), "ax bz")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lines: lines[:-40], "cut short"),
        (lambda lines: lines[1:], "has no .data. line"),
        (lambda lines: lines[:10] + lines[11:], "states 35 1-grams and holds 34"),
        (lambda lines: [*lines[:10], "ax -1.5", *lines[11:]], "line 11: 'ax -1.5' is no 1-gram"),
    ],
)
def test_a_damaged_model_is_explained(arpa, spoil, message):
    arpa.write_text(
        "\n".join(spoil(arpa.read_text(encoding="utf-8").splitlines())), encoding="utf-8"
    )
    with pytest.raises(InputError, match=message):
        open_lm(arpa)


def test_a_model_of_other_words_is_refused(arpa, tmp_path):
    with pytest.raises(InputError, match=r"do not match the run's.*lacks hello"):
        matched(open_lm(arpa), {"hello": 9, "ax": 1})
    with pytest.raises(InputError, match=r"0% of the training text's characters, and lacks h"):
        matched(open_lm(saved(estimated(["д а ▁ н е т"]), tmp_path / "lm")), {"hello": 9})
