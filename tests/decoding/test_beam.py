import collections
import functools
import itertools
import random

import numpy as np
import pytest
import torch

from asr.config import DecodeConfig
from asr.criteria import ASG, CTC, Transducer
from asr.criteria.lattice import best_states
from asr.decoding.beam import FrameBeam
from asr.decoding.lm.arpa import as_arpa, read_arpa
from asr.decoding.lm.estimate import estimate
from asr.decoding.lm.units import characters, into_pieces
from asr.decoding.paths import Labels, best_paths, path_scores
from asr.decoding.vocabulary import Vocabulary
from asr.decoding.words import words_of
from asr.text.normalise import as_words
from tests.decoding import plain_search as plain
from tests.helpers import write_text

LETTERS, PIECES = ["a", "b", "▁"], ["▁a", "b", "▁ab", "a"]
CRITERIA = {
    "ctc": (LETTERS, lambda: ctc_over(LETTERS)),
    "pieces": (PIECES, lambda: ctc_over(PIECES)),
    "asg": (LETTERS, lambda: ASG(3, 1, use_garbage=False)),
    "garbage": (LETTERS, lambda: ASG(3, 1, use_garbage=True)),
    "repeats": (LETTERS, lambda: ASG(3, 2, use_garbage=False)),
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


@pytest.mark.parametrize(("num_tokens", "is_tried"), [(100, True), (101, False)])
def test_an_unlikely_token_is_tried_among_letters_and_not_among_pieces(num_tokens, is_tried):
    tokens, frame = [chr(0x4E00 + n) for n in range(num_tokens)], np.full(num_tokens + 1, -20.0)
    frame[:2] = 0, -9
    no_words, config = Vocabulary({}, None, False), DecodeConfig(nbest=9)
    found = FrameBeam(ctc_over(tokens), tokens, no_words, config).search(frame[None])
    assert (tokens[1] in [hypothesis.text for hypothesis in found]) == is_tried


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
    found = FrameBeam(
        criterion, labels.tokens, Vocabulary({}, None, False), DecodeConfig(**WIDE)
    ).search(*scored)
    assert_best(found, brute_force(criterion, labels, scored))
    for text, _, path in found:
        words = words_of(labels.hypothesis(np.array(path), np.zeros(len(path))), labels.tokens)
        assert " ".join(word.text for word in words) == text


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
    lm = read_arpa(write_text(tmp_path / "lm", ARPA))
    criterion, labels, scored = case(name, 7)
    totals = {}
    for text, score in brute_force(criterion, labels, scored).items():
        words = [word if word in UNIGRAMS else "<unk>" for word in text.split()]
        if not (closed and "<unk>" in words):
            lm_score = log_probability(words) - 2 * words.count("<unk>")
            totals[text] = score + 0.7 * lm_score + 0.4 * len(words)
    weights = {"lm_weight": 0.7, "word_score": 0.4, "unknown_score": -2.0, "spelling_weight": 0.0}
    config = DecodeConfig(**WIDE, **weights)
    vocabulary = Vocabulary({word: word for word in lm.words}, lm, closed)
    assert_best(FrameBeam(criterion, labels.tokens, vocabulary, config).search(*scored), totals)


WEIGHTS = {"lm_weight": 0.7, "word_score": 0.4, "unknown_score": -1.0, "spelling_weight": 0.8}
HOTWORDS = ["ba", "a b", "b", "b b", "aab"]


@functools.cache
def every_text(name):
    criterion, labels, scored = case(name, 5)
    return criterion, labels, scored, brute_force(criterion, labels, scored)


def assert_as_brute_force(name, vocabulary, config, score_text, hotwords=(), segmented=True):
    criterion, labels, scored, totals = every_text(name)
    beam = FrameBeam(criterion, labels.tokens, vocabulary, config, segmented)
    found = beam.with_hotwords({None: list(hotwords)}).search(*scored)
    assert_best(found, {text: score + score_text(text) for text, score in totals.items()})


def arpa_of(sentences, order):
    return "".join(as_arpa(estimate([sentences], order)))


def random_texts(seed, count=30, letters="ab"):
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(1, 3))) for _ in range(7)]
    return [" ".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(count)]


def word_model(folder, config, hotwords=(), seed=0):
    """A vocabulary, and the plain score of a text under it."""
    arpa = arpa_of(map(str.split, random_texts(seed)), 3)
    lm = read_arpa(write_text(folder / "lm", arpa))
    spelling = plain.PlainLm(arpa_of(map(list, lm.words), 5))
    vocabulary = Vocabulary({word: word for word in lm.words}, lm, config.lexicon)
    return vocabulary, plain.word_scorer(plain.PlainLm(arpa), spelling, config, hotwords)


@pytest.mark.parametrize("hotwords", [[], ["bab", "abb", "b"]])
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("name", CRITERIA)
def test_so_it_does_when_unknown_words_cost_by_their_spelling(tmp_path, name, closed, hotwords):
    config = DecodeConfig(**WIDE, **WEIGHTS, lexicon=closed)
    vocabulary, score_text = word_model(tmp_path, config, hotwords)
    assert_as_brute_force(name, vocabulary, config, score_text, hotwords)


CUTTERS = {
    "characters": characters,
    "characters without a separator": lambda text: list(text.replace(" ", "")),
    "characters that lack one": lambda text: characters(text.replace("b", "a")),
    "pieces": into_pieces(["▁", "a", "b", "▁a", "▁aba", "bb", "abba", "bab"]),
    "segmented words": lambda text: [word for word in text.split() if word != "a"],
}


@pytest.mark.parametrize("units", CUTTERS)
@pytest.mark.parametrize("name", ["ctc", "repeats", "transducer"])
def test_so_it_does_with_a_model_of_smaller_units(tmp_path, name, units):
    config = DecodeConfig(**WIDE, **WEIGHTS)
    for seed in range(3):
        arpa = arpa_of(map(CUTTERS[units], random_texts(seed)), 4)
        lm = read_arpa(write_text(tmp_path / "lm", arpa))
        vocabulary = Vocabulary({}, lm, False, {unit: unit for unit in lm.words})
        score_text = plain.unit_scorer(plain.PlainLm(arpa), config)
        assert_as_brute_force(name, vocabulary, config, score_text)


@pytest.mark.parametrize("gap", [" ", ""])
@pytest.mark.parametrize("name", CRITERIA)
def test_only_whole_matches_of_hotwords_keep_their_bonus(name, gap):
    config = DecodeConfig(**WIDE, hotword_score=0.9)

    def bonus(text):
        return 0.9 * plain.hotword_letters(text, HOTWORDS, gap)

    assert_as_brute_force(name, Vocabulary({}, None, False), config, bonus, HOTWORDS, bool(gap))


def spiky(labels, num_classes, seed, frames=40):
    """Like a trained model's: most frames are sure, and many of them are silent."""
    rng = np.random.default_rng(seed)
    planted = rng.integers(num_classes, size=frames)
    if labels.silent is not None:
        planted[rng.random(frames) < 0.5] = labels.silent
    logits = rng.normal(size=(frames, num_classes))
    logits[range(frames), planted] += rng.choice([3, 16, 16], frames)
    return torch.from_numpy(logits).log_softmax(-1).float().numpy()


@pytest.mark.parametrize("name", CRITERIA)
def test_the_usual_pruning_finds_what_the_plain_search_finds(tmp_path, name):
    config = DecodeConfig(**WEIGHTS, beam_size=64)
    vocabulary, score_text = word_model(tmp_path, config)
    criterion, labels, (_, transitions) = case(name, 2)
    for seed in range(2):
        frames = spiky(labels, criterion.num_outputs, seed, 25)
        totals = plain.plain_search(labels, frames, transitions, score_text, 256)
        beam = FrameBeam(criterion, labels.tokens, vocabulary, config)
        found, alone = (beam.with_settings(nbest=n).search(frames, transitions)[0] for n in (2, 1))
        assert found.text == alone.text == max(totals, key=totals.get)
        assert found.score == pytest.approx(totals[found.text], abs=0.01)
        assert alone.score < found.score + 0.01  # It may have lost some of the text's paths.


@pytest.mark.parametrize("name", CRITERIA)
def test_chunks_and_threads_change_nothing(tmp_path, name, monkeypatch):
    config = DecodeConfig(**WEIGHTS, beam_size=6, nbest=3)
    criterion, labels, (_, transitions) = case(name, 2)
    beam = FrameBeam(criterion, labels.tokens, word_model(tmp_path, config)[0], config)
    beam = beam.with_hotwords({None: HOTWORDS})
    utterances = [(spiky(labels, criterion.num_outputs, seed), transitions) for seed in range(8)]
    alone = [beam.search(*utterance) for utterance in utterances]
    for seed, ((frames, _), whole) in enumerate(zip(utterances, alone)):
        search, done = beam.start(transitions), 0
        for chunk in np.split(frames, np.sort(np.random.default_rng(seed).integers(41, size=6))):
            search.feed(chunk)
            done += len(chunk)
            assert search.best() == beam.search(frames[:done], transitions)
        assert search.best() == whole
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert list(beam.search_all(utterances)) == alone


def test_a_narrow_beam_finds_more_when_it_need_not_keep_alternatives(tmp_path):
    config = DecodeConfig(**WEIGHTS, beam_size=8)
    beam = FrameBeam(ctc_over(LETTERS), LETTERS, word_model(tmp_path, config)[0], config)
    utterances = [spiky(beam.labels, 4, seed, 150) for seed in range(30)]
    best, alone, with_alternatives = (
        [search.search(frames)[0].text for frames in utterances]
        for search in (
            beam.with_settings(beam_size=500, nbest=2),
            beam,
            beam.with_settings(nbest=2),
        )
    )
    assert sum(map(str.__eq__, best, alone)) > sum(map(str.__eq__, best, with_alternatives))


def test_a_language_model_does_not_glue_unknown_words(tmp_path):
    tokens = list("abcd▁")
    path = [tokens.index(letter) for letter in "cdcd▁dcdc▁cdc"]
    logits = 8 * torch.eye(6)[path]
    logits[[4, 9], 5] = 5  # Each space could also be a blank.
    sentences = map(str.split, ["ab ba abc dab cad", "bad cab ab ab dad"])
    lm = read_arpa(write_text(tmp_path / "lm", arpa_of(sentences, 2)))
    vocabulary = Vocabulary({word: word for word in lm.words}, lm, False)
    beam = FrameBeam(ctc_over(tokens), tokens, vocabulary, DecodeConfig())
    scores = logits.log_softmax(-1).numpy()
    assert beam.search(scores)[0].text == "cdcd dcdc cdc"
    flat = beam.with_settings(lm_weight=0.5, spelling_weight=0.0, unknown_score=-10.0)
    assert flat.search(scores)[0].text == "cdcddcdccdc"


def test_an_utterance_has_its_own_hotwords_and_a_begun_one_stays_in_a_narrow_beam():
    logits = torch.tensor([[2, 0, -9, -9], [-9, -9, -9, 9], [2, 0, -9, -9], [-9, -9, -9, 9.0]])
    config = DecodeConfig(beam_size=1, hotword_score=3.0)
    beam = FrameBeam(ctc_over(LETTERS), LETTERS, Vocabulary({}, None, False), config)
    beam = beam.with_hotwords({"one": ["bb"], "two": ["ab"]})
    scores = path_scores(ctc_over(LETTERS), logits.expand(3, 4, 4), torch.tensor([4] * 3))
    found = beam.search_all(scores, ["one", "two", "three"])
    assert [best.text for (best,) in found] == ["bb", "ab", "aa"]


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", CRITERIA)
def test_scores_that_are_not_finite_and_no_frames_still_give_a_path(name, value):
    criterion, labels, (frames, transitions) = case(name, 0)
    beam = FrameBeam(criterion, labels.tokens, Vocabulary({}, None, False), DecodeConfig())
    assert beam.search(frames[:0], transitions)[0][:3] == ("", 0.0, [])
    for spoiled in (0, 2):
        frames[spoiled] = value
        path = beam.search(frames, transitions)[0].path
        assert len(path) == 5 and set(path) <= set(range(criterion.num_outputs))


def test_a_beam_that_ends_inside_a_word_still_gives_a_transcript():
    scores = np.log(np.array([[0.97, 0.01, 0.01, 0.01]] * 2))
    beam = FrameBeam(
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

    beam = FrameBeam(criterion, labels.tokens, Vocabulary({}, None, False), DecodeConfig(**WIDE))
    best_classes = best_paths(criterion, emissions, lengths).tolist()
    rows = path_scores(criterion, emissions, lengths)
    for scored, classes, nbest in zip(rows, best_classes, beam.search_all(rows), strict=True):
        paths = itertools.product(range(criterion.num_outputs), repeat=len(scored.frames))
        best = max(paths, key=lambda path: score_of(path, *scored))
        greedy = tuple(classes[: len(scored.frames)])
        assert (greedy, labels.text_of(greedy)) == (best, to_words(tokens_of(best, criterion)))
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
