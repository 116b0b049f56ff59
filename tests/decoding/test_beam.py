import collections
import itertools

import numpy as np
import pytest
import torch

from asr.config import DecodeConfig
from asr.criteria import ASG, CTC, Transducer
from asr.decoding.alignment import best_states
from asr.decoding.beam import BeamSearch
from asr.decoding.decoder import BestPath, Labels, path_scores
from asr.decoding.lm.arpa import read_entries
from asr.decoding.lm.models import NgramModel
from asr.decoding.vocabulary import Vocabulary
from asr.decoding.word_times import words_on
from asr.text.normalise import as_words
from tests.helpers import write_text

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


# Logarithms to base 10: each word's probability and back-off weight, and the pairs'.
UNIGRAMS = {
    "<s>": (-99, -0.3),
    "</s>": (-0.7, 0),
    "<unk>": (-1.5, 0),
    "a": (-0.6, -0.2),
    "aa": (-1.1, -0.1),
    "ab": (-0.5, -0.4),
    "b": (-0.9, -0.25),
}
BIGRAMS = {("<s>", "a"): -0.4, ("a", "ab"): -0.2, ("ab", "b"): -0.5, ("ab", "</s>"): -0.3}
ARPA = "\n".join(
    [
        f"\\data\\\nngram 1={len(UNIGRAMS)}\nngram 2={len(BIGRAMS)}\n\n\\1-grams:",
        *(f"{score}\t{word}\t{backoff}" for word, (score, backoff) in UNIGRAMS.items()),
        "\n\\2-grams:",
        *(f"{score}\t{first} {second}" for (first, second), score in BIGRAMS.items()),
        "\n\\end\\\n",
    ]
)


def log_probability(words):
    return np.log(10) * sum(
        BIGRAMS.get((first, second), UNIGRAMS[first][1] + UNIGRAMS[second][0])
        for first, second in itertools.pairwise(["<s>", *words, "</s>"])
    )


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("name", CRITERIA)
def test_so_it_does_with_a_language_model_and_a_lexicon(tmp_path, name, closed):
    lm = NgramModel(read_entries(write_text(tmp_path / "lm", ARPA)))
    criterion, labels, scored = case(name, 7)
    totals = {}
    for text, score in brute_force(criterion, labels, scored).items():
        words = [word if word in UNIGRAMS else "<unk>" for word in text.split()]
        if not (closed and "<unk>" in words):
            lm_score = log_probability(words) - 2 * words.count("<unk>")
            totals[text] = score + 0.7 * lm_score + 0.4 * len(words)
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


@pytest.mark.parametrize("name", CRITERIA)
def test_both_decoders_give_each_utterance_of_a_batch_its_best(name):
    criterion, labels, _ = case(name, 1)
    emissions, lengths = 1.5 * torch.randn(2, 4, criterion.num_outputs), torch.tensor([4, 3])

    def to_words(tokens):
        return as_words("".join(labels.tokens[token] for token in tokens))

    beam = BeamSearch(criterion, labels.tokens, Vocabulary({}, None, False), DecodeConfig(**WIDE))
    decoded = (d.decode(emissions, lengths) for d in (BestPath(criterion, to_words), beam))
    rows = path_scores(criterion, emissions, lengths)
    for scored, (greedy,), nbest in zip(rows, *decoded, strict=True):
        paths = itertools.product(range(criterion.num_outputs), repeat=len(scored.frames))
        best = max(paths, key=lambda path: score_of(path, *scored))
        assert (tuple(greedy.path), greedy.text) == (best, to_words(tokens_of(best, criterion)))
        assert_best(nbest, brute_force(criterion, labels, scored))


@pytest.mark.parametrize(
    ("name", "wanted"), [("ctc", [0, 0]), ("asg", [1, 0]), ("garbage", [4, 1, 4, 0, 4])]
)
def test_forced_alignment_is_the_best_path_that_spells_the_target(name, wanted):
    criterion, _, scored = case(name, 3)
    target = torch.tensor([0, 0])
    lattice = criterion.lattice(target)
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
