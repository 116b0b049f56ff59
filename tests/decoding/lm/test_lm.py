import gzip
import math
import random

import pytest

from asr.decoding.lm import models as models
from asr.decoding.lm.estimate import estimate_arpa
from asr.decoding.vocabulary import match_words
from asr.support.errors import InputError
from asr.text import Preprocessor
from asr.text.tokens import TokenTable
from tests.helpers import ROOT

LETTERS = list("abcdefghijklmnopqrstuvwxyz▁")
PREPROCESSOR = Preprocessor(TokenTable(LETTERS), LETTERS)


def sentences(seed=0, count=300):
    rng = random.Random(seed)
    words = [a + b for a in "abcdefgh" for b in "xyzw"]
    weights = [1 / rank for rank in range(1, 33)]
    return [" ".join(rng.choices(words, weights, k=rng.randint(0, 6))) for _ in range(count)]


def score(lm, text):
    state, total = lm.start(), 0
    for word in [*text.split(), "</s>"]:
        state, part = lm.score(state, word)
        total += part
    return total


@pytest.fixture
def arpa(tmp_path):
    (tmp_path / "lm.arpa").write_text(estimate_arpa(sentences(), 3), encoding="utf-8")
    return tmp_path / "lm.arpa"


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("texts", [sentences(), ["ax"]])
def test_every_context_s_probabilities_sum_to_one(tmp_path, order, texts):
    (tmp_path / "lm").write_text(estimate_arpa(texts, order), encoding="utf-8")
    lm = models.open_lm(tmp_path / "lm")
    for text in sentences(1, 10):
        state = lm.start()
        for word in text.split():
            chances = [math.exp(lm.score(state, w)[1]) for w in [*lm.words, "</s>", "<unk>"]]
            assert sum(chances) == pytest.approx(1, abs=1e-4) and min(chances) > 0
            state = lm.score(state, word if word in lm.words else "<unk>")[0]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_kenlm_reads_our_model_and_scores_as_we_do(arpa, monkeypatch, pack):
    pytest.importorskip("flashlight.lib.text")
    ours = models.open_lm(arpa)
    # It is the text's size that counts, not the file's.
    monkeypatch.setattr(models, "_LARGE_BYTES", len(arpa.read_text(encoding="utf-8")) - 1)
    arpa.write_bytes(pack(arpa.read_bytes()))
    theirs = models.open_lm(arpa)
    assert isinstance(theirs, models.KenLM) and theirs.words == ours.words
    for text in [*sentences(2, 50), "ax <unk> ay"]:
        assert score(theirs, text) == pytest.approx(score(ours, text), abs=1e-4)


def test_a_kenlm_binary_scores_as_its_text_does(arpa, tmp_path):
    """The fixture is `build_binary trie` of the model that `arpa` writes."""
    pytest.importorskip("flashlight.lib.text")
    path = ROOT / "tests/fixtures/trigram.kenlm"
    ours, binary = models.open_lm(arpa), models.open_lm(path)
    assert sorted(binary.words) == ours.words
    for text in sentences(2, 50):
        assert score(binary, text) == pytest.approx(score(ours, text), abs=1e-4)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="cut short"):
        models.open_lm(tmp_path / "cut")


def test_an4s_own_model_loads_as_it_is(shared):
    lm = models.open_lm(shared / "an4/etc/an4.lm")
    words = match_words(lm, "an4.lm", PREPROCESSOR, {"yes": 3, "zero": 1})
    assert words["zero"] == "ZERO"
    assert lm.score(lm.start(), "YES")[1] == pytest.approx(-2.0253 * math.log(10))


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
    assert score(models.open_lm(tmp_path / "other"), "ax bz") == score(
        models.open_lm(arpa), "ax bz"
    )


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
        models.open_lm(arpa)


def test_a_model_of_other_words_is_refused(arpa):
    with pytest.raises(InputError, match=r"do not match the run's.*lacks hello"):
        match_words(models.open_lm(arpa), "lm", PREPROCESSOR, {"hello": 9, "ax": 1})
