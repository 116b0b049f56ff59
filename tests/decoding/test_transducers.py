"""A transducer's greedy search and beam, each against a search that is too plain to be wrong."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch

from asr.config import DecodeConfig
from asr.criteria import CTC, rnnt_loss
from asr.decoding.beam import FrameBeam
from asr.decoding.greedy import Emission, GreedySearch, as_hypothesis
from asr.decoding.hypothesis import Hypothesis, UtteranceScores
from asr.decoding.lm.estimate import estimate
from asr.decoding.paths import Labels
from asr.decoding.transducer_beam import TransducerBeam, TransducerSearch
from asr.decoding.vocabulary import Vocabulary
from asr.decoding.words import words_of
from asr.models.transducer import LSTMPredictor, StatelessPredictor, TransducerHead
from asr.text.normalise import FIRST_BYTE
from tests.decoding.lm.test_lm import sentence_scores

TOKENS = ["a", "b", "▁"]
NO_WORDS = Vocabulary({}, None, False)
WIDE = {"beam_size": 5000, "beam_threshold": 1e3, "token_threshold": 1e3, "blank_threshold": 1e3}
KINDS = list(itertools.product([LSTMPredictor, StatelessPredictor], [0, 4]))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def random_head(seed, predictor=LSTMPredictor, durations=0, max_symbols=3):
    torch.manual_seed(seed)
    head = TransducerHead(predictor(4, 6, 2, 0.0), durations, max_symbols, with_ctc=False).eval()
    for weight in head.parameters():
        weight.normal_(0, 0.8)
    head.joiner.bias[3] += 1
    return head


def beam_of(head, vocabulary=NO_WORDS, **settings):
    config = DecodeConfig(**settings)
    return TransducerBeam(head, contextlib.nullcontext, TOKENS, vocabulary, config)


def searched(beam, *chunks):
    search = TransducerSearch(beam)
    for chunk in chunks:
        search.feed(chunk)
    return search.best()


def step_by_step(head, frames):
    """Predict anew from all labels at each step, with the predictor's pass of training."""
    written, frame, at_frame = [], 0, 0
    while frame < len(frames):
        labels = torch.tensor([[token for token, _ in written]], dtype=torch.long)
        prediction = head.predict(labels, torch.tensor([len(written)]))[0, -1]
        logits, durations = head.join(frames[frame], prediction)
        label, advance = int(logits.argmax()), int(durations.argmax()) if len(durations) else 0
        if label != head.blank:
            written.append((label, frame))
            at_frame += 1
        if advance or label == head.blank or at_frame == head.max_symbols:
            frame, at_frame = frame + max(advance, 1), 0
    return written


@pytest.mark.parametrize(("predictor", "durations"), KINDS)
def test_a_greedy_batch_in_any_chunks_is_each_utterance_step_by_step(predictor, durations):
    num_labels = 0
    for seed in range(8):
        head, lengths = random_head(seed, predictor, durations), torch.tensor([23, 1, 0, 9, 16])
        frames = 2 * torch.randn(5, 23, 6)
        expected = [step_by_step(head, row[:length]) for row, length in zip(frames, lengths)]
        num_labels += sum(map(len, expected))
        for size in (23, 1, 4):
            search = GreedySearch(head, 5)
            for start in range(0, 23, size):
                search.feed(frames[:, start:][:, :size], (lengths - start).clamp(0, size).tolist())
            assert [[e[:2] for e in search.emissions(row)] for row in range(5)] == expected
    assert num_labels > 100


def log_probability(head, frames, labels):
    target = torch.tensor([labels], dtype=torch.long)
    predictions = head.predict(target, torch.tensor([len(labels)]))
    return -rnnt_loss(frames[None], predictions, *head.joiner.parameters(), list(target)).item()


@pytest.mark.parametrize("seed", range(4))
def test_a_wide_beam_gives_each_text_the_sum_of_its_paths_and_its_language_model(seed):
    head, frames = random_head(seed, max_symbols=30), torch.randn(3, 6)
    head.joiner.bias[3] += 8  # Then longer sequences than those below hardly count.
    totals = {}
    for labels in (x for size in range(6) for x in itertools.product(range(3), repeat=size)):
        text = " ".join("".join(TOKENS[n] for n in labels).replace("▁", " ").split())
        totals[text] = np.logaddexp(
            totals.get(text, -math.inf), log_probability(head, frames, labels)
        )
    settings = WIDE | {"beam_size": 300, "beam_threshold": 22.0, "nbest": 3}
    found = searched(beam_of(head, **settings), frames).nbest
    assert [text for text, _ in found] == sorted(totals, key=totals.get, reverse=True)[:3]
    assert dict(found) == pytest.approx({text: totals[text] for text, _ in found}, abs=0.02)

    lm = estimate([[["ab"], ["a", "b"], ["ab", "a"]]], 2).as_model()
    words = Vocabulary({word: word for word in ("a", "b", "ab")}, lm, closed=True)
    settings |= {"lm_weight": 0.5, "word_score": 0.7}
    for text, score in searched(beam_of(head, words, **settings), frames).nbest:
        extra = 0.5 * sentence_scores(lm, text.split()).sum() + 0.7 * len(text.split())
        assert set(text.split()) <= {"a", "b", "ab"}
        assert score == pytest.approx(totals[text] + extra, abs=0.02)


@pytest.mark.parametrize(("predictor", "durations"), KINDS)
def test_a_beam_ignores_its_chunks_and_is_greedy_when_the_model_is_sure(predictor, durations):
    for seed in range(3):
        head, frames = random_head(seed, predictor, durations), 2 * torch.randn(14, 6)
        beam = beam_of(head, beam_size=4, nbest=2)
        whole, cut = searched(beam, frames), searched(beam, *frames.split(3))
        assert whole.nbest == cut.nbest and whole.starts.tolist() == cut.starts.tolist()
        for weight in head.joiner.parameters():
            weight *= 1000
        sure = searched(beam, frames)
        assert list(zip(sure.tokens.tolist(), sure.starts.tolist())) == step_by_step(head, frames)


@pytest.mark.parametrize("durations", [0, 3])
def test_a_hotword_wins_where_it_is_worth_its_cost(durations):
    head, frames = random_head(1, durations=durations), torch.randn(8, 6)
    beam = beam_of(head, hotword_score=6.0)
    assert "babb" not in searched(beam, frames).nbest[0][0].split()
    assert "babb" in searched(beam.with_hotwords({None: ["babb"]}), frames).nbest[0][0].split()


def test_a_model_that_gives_nan_ends_both_searches():
    head, frames = random_head(0, durations=3), torch.full((5, 6), torch.nan)
    (search := GreedySearch(head, 1)).feed(frames[None], [5])
    assert len(search.emissions(0)) <= 15 and len(searched(beam_of(head), frames).tokens) <= 15


def test_a_late_mark_does_not_stretch_its_word():
    emissions = [Emission(0, 2, 3, -0.1), Emission(1, 30, 4, -0.2), Emission(0, 38, 4, -0.3)]
    words = words_of(as_hypothesis(emissions, 40, tokens := ["▁no", "."]), tokens)
    assert [word[:3] for word in words] == [("no.", 2, 5), ("no", 38, 40)]


def test_nor_does_it_on_a_path_of_frames_but_an_opening_mark_keeps_its_time():
    labels, path = Labels(tokens := ["a", "▁", "¿", "?"], silent=4), np.array([1, 4, 2, 0, 4, 4, 3])
    best = labels.scored_hypothesis(path, UtteranceScores(np.zeros((7, 5), np.float32), None))
    assert [word[:3] for word in words_of(best, tokens)] == [("¿a?", 2, 4)]


def test_tokens_for_bytes_write_one_letter():
    tokens = ["▁a", *(chr(FIRST_BYTE + byte) for byte in "ř".encode()), ""]
    starts = np.arange(5)
    words = words_of(Hypothesis(np.array([0, 1, 2, 3, 0]), starts, starts + 1, np.zeros(5)), tokens)
    assert [word[:3] for word in words] == [("ař", 0, 3), ("a", 4, 5)]


def test_a_mark_ends_a_hotword_or_a_known_word_in_both_searches():
    tokens, config = ["a", "b", ","], DecodeConfig(hotword_score=2.0, lm_weight=0.0)
    head, frames = random_head(0), torch.zeros(3, 6)
    # Frame by frame, the model writes a, then rather a than b, then a comma.
    logits = torch.tensor([[9.0, 0, 0, 0], [9, 8, 0, 0], [0, 0, 9, 0]])
    head.max_symbols, head.join = (
        1,
        lambda frame, rows: (frame[:4].expand(len(rows), 4), rows[:, :0]),
    )
    frames[:, :4] = logits
    criterion = CTC(blank=3)
    criterion.num_outputs = 4
    cases = [(NO_WORDS, ["ab"]), (Vocabulary({"ab": "ab"}, None, True), [])]
    # The comma is a letter of another hotword, or of a known word.
    cases += [(NO_WORDS, ["ab", "b,b"]), (Vocabulary({"b,": "b,"}, None, True), ["ab"])]
    for words, hotwords in cases:
        beam = TransducerBeam(head, contextlib.nullcontext, tokens, words, config)
        assert searched(beam.with_hotwords({None: hotwords}), frames).nbest[0][0] == "ab,"
        beam = FrameBeam(criterion, tokens, words, config).with_hotwords({None: hotwords})
        assert beam.search(logits.log_softmax(1).numpy())[0].text == "ab,"
