import collections
import itertools

import numpy as np
import pytest
import torch

from asr.config import DecodeConfig
from asr.criteria import ASG, CTC, Transducer
from asr.decoding.alignment import best_states
from asr.decoding.beam import BeamSearch
from asr.decoding.decoder import Labels, path_scores
from asr.decoding.lm.arpa import read_entries
from asr.decoding.lm.estimate import estimate_arpa
from asr.decoding.lm.models import NgramModel
from asr.decoding.vocabulary import Vocabulary
from asr.decoding.word_times import words_on
from asr.text.normalise import as_words

LETTERS, PIECES = ["a", "b", "▁"], ["▁a", "b", "▁ab", "a"]
CRITERIA = {
    "ctc": (LETTERS, lambda: ctc_over(LETTERS)),
    "pieces": (PIECES, lambda: ctc_over(PIECES)),
    "asg": (LETTERS, lambda: ASG(3, 1, use_garbage=False)),
    "garbage": (LETTERS, lambda: ASG(3, 1, use_garbage=True)),
    "transducer": (
        PIECES,
        lambda: Transducer(PIECES, {"a": 0, "b": 1, "▁": 2}, "optional", ngram=2),
    ),
}
WIDE = {"beam_size": 10_000, "beam_threshold": 1000.0, "nbest": 5}


def ctc_over(tokens):
    criterion = CTC(blank=len(tokens))
    criterion.num_outputs = len(tokens) + 1
    return criterion


def case(name, seed, frames=5):
    torch.manual_seed(seed)
    tokens, criterion = CRITERIA[name][0], CRITERIA[name][1]()
    for parameter in criterion.parameters():
        torch.nn.init.normal_(parameter)
    emissions = 1.5 * torch.randn(1, frames, criterion.num_outputs)
    (scored,) = path_scores(criterion, emissions, torch.tensor([frames]))
    return criterion, Labels(tokens, criterion.silent, criterion.num_replabels), scored


def score_of(path, frames, transitions):
    score = frames[range(len(path)), path].sum(dtype=float)
    if transitions is not None:
        score += transitions[0, path[0]] + sum(
            transitions[1 + b, a] for a, b in itertools.pairwise(path)
        )
    return score


def tokens_of(path, criterion):
    return criterion.unpack([k for k, _ in itertools.groupby(path) if k != criterion.silent])


def brute_force(criterion, labels, scored):
    totals = collections.defaultdict(lambda: -np.inf)
    for path in itertools.product(range(scored.frames.shape[1]), repeat=len(scored.frames)):
        text = as_words("".join(labels.tokens[token] for token in tokens_of(path, criterion)))
        totals[text] = np.logaddexp(totals[text], score_of(path, *scored))
    return totals


def assert_best(found, totals):
    best = sorted(totals, key=totals.get, reverse=True)[:5]
    assert [hypothesis.text for hypothesis in found] == best
    np.testing.assert_allclose(
        [hypothesis.score for hypothesis in found], [totals[t] for t in best], atol=1e-4
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", CRITERIA)
def test_a_wide_beam_finds_the_transcripts_that_brute_force_finds(name, seed):
    criterion, labels, scored = case(name, seed)
    found = BeamSearch(
        criterion, labels.tokens, Vocabulary({}, None, False), DecodeConfig(**WIDE)
    ).search(*scored)
    assert_best(found, brute_force(criterion, labels, scored))
    for text, _, path in found:
        assert " ".join(word.text for word in words_on(path, scored.frames, labels)) == text


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("name", CRITERIA)
def test_so_it_does_with_a_language_model_and_a_lexicon(tmp_path, name, closed):
    (tmp_path / "lm").write_text(
        estimate_arpa(["a ab", "ab ab b", "aa", "b a ab"], 2), encoding="utf-8"
    )
    lm = NgramModel(read_entries(tmp_path / "lm"))
    criterion, labels, scored = case(name, 7)
    totals = {}
    for text, score in brute_force(criterion, labels, scored).items():
        state, words = lm.start(), [word if word in lm.words else "<unk>" for word in text.split()]
        for word in [*words, "</s>"]:
            state, part = lm.score(state, word)
            score += 0.7 * (part - 2 * (word == "<unk>"))
        if not (closed and "<unk>" in words):
            totals[text] = score + 0.4 * len(words)
    config = DecodeConfig(**WIDE, lm_weight=0.7, word_score=0.4, unknown_score=-2.0)
    vocabulary = Vocabulary({word: word for word in lm.words}, lm, closed)
    assert_best(BeamSearch(criterion, labels.tokens, vocabulary, config).search(*scored), totals)


def test_a_beam_that_ends_inside_a_word_still_gives_a_transcript():
    scores = np.log(np.array([[0.97, 0.01, 0.01, 0.01]] * 2))
    beam = BeamSearch(
        ctc_over(LETTERS),
        LETTERS,
        Vocabulary({"abb": "abb"}, None, True),
        DecodeConfig(beam_size=1),
    )
    assert beam.search(scores)[0].text == "a"


@pytest.mark.parametrize("name", ["ctc", "asg", "garbage"])
def test_forced_alignment_is_the_best_path_that_spells_the_target(name):
    criterion, _, scored = case(name, 3)
    target = torch.tensor([0, 0])
    lattice = criterion.lattice(target)
    wanted = criterion.pack(target).tolist()
    paths = [
        path
        for path in itertools.product(range(scored.frames.shape[1]), repeat=5)
        if [k for k, _ in itertools.groupby(path) if name != "ctc" or k != 3] == wanted
    ]
    best = max(paths, key=lambda path: score_of(path, *scored))
    assert tuple(lattice.labels[0, best_states(*scored, lattice)]) == best
    assert best_states(scored.frames[:1], scored.transitions, lattice) is None


def test_a_narrow_band_follows_a_planted_path():
    rng = np.random.default_rng(0)
    target = rng.integers(3, size=400)
    planted = [label for token in target for label in [token] * rng.integers(1, 4) + [3]]
    scores = rng.normal(size=(len(planted), 4)) + 12 * np.eye(4)[planted]
    lattice = CTC(3).lattice(torch.from_numpy(target))
    assert lattice.labels[0, best_states(scores, None, lattice, band=32)].tolist() == planted
