"""The aligner on emissions that are written by hand, so that each word's frames are known."""

import io
import random

import numpy as np
import pytest
import torch

from asr.alignment import aligner
from asr.alignment.anchors import find_anchors
from asr.alignment.coverage import build_alignment
from asr.alignment.emissions import RecordingEmissions
from asr.alignment.known_text import known_words
from asr.criteria import ASG, CTC, Transducer
from asr.decoding.hypothesis import UtteranceScores
from asr.decoding.paths import Labels
from asr.text import Preprocessor
from asr.text.tokens import TokenTable
from tests.helpers import passage_of

LETTERS = "▁abcdefghijklmnop"
FRAME = 0.02


class Speaker:
    def __init__(self, kind="ctc", error_rate=0.0):
        self.rng, self.error_rate = random.Random(0), error_rate
        tokens = [*LETTERS, *(["▁a", "ab", "cd", "▁ef"] if kind == "transducer" else [])]
        in_letters = kind == "transducer"
        self.tokenizer = Preprocessor(TokenTable(tokens), LETTERS, grapheme_targets=in_letters)
        if kind == "ctc":
            self.criterion = CTC(len(tokens))
            self.criterion.num_outputs = len(tokens) + 1
        elif kind == "asg":
            self.criterion = ASG(len(tokens), num_replabels=1, use_garbage=True)
        else:
            self.criterion = Transducer(tokens, self.tokenizer.graphemes_to_index, "optional")
        self.labels, self.has_transitions = Labels.of(self.criterion, tokens), kind == "asg"

    def sentence(self):
        sizes = [self.rng.randint(3, 7) for _ in range(self.rng.randint(6, 12))]
        return " ".join("".join(self.rng.choices(LETTERS[1:], k=size)) for size in sizes)

    def say(self, sentences):
        """The reading, and the start of each sentence in seconds."""
        labels, path, starts = self.labels, [], []
        for sentence in sentences:
            path += [labels.silent] * 25
            starts.append(len(path) * FRAME)
            rest, target = sentence.replace(" ", "▁") + "▁", []
            while rest:
                token = max(filter(rest.startswith, labels.tokens), key=len)
                target.append(labels.tokens.index(token))
                rest = rest[len(token) :]
            if labels.num_replabels:
                packed = self.criterion.pack(torch.tensor(target)).tolist()
                target = [label for label in packed if label != labels.silent]
            for place, label in enumerate(target):
                is_wrong = place > 0 and self.rng.random() < self.error_rate
                path += [self.rng.randrange(2, 17) if is_wrong else label, labels.silent]
        classes = self.criterion.num_outputs
        scores = np.where(np.eye(classes, dtype=bool)[path], 0, -7).astype(np.float32)
        moves = np.full((classes + 1, classes), 0.3, np.float32) if self.has_transitions else None
        path, everything = np.array(path), UtteranceScores(scores, moves)
        passage = passage_of(labels, path, np.zeros(len(path)), 0, FRAME, everything)
        return RecordingEmissions([passage], labels, io.BytesIO()), starts

    def align(self, reading, text, edge_cost=aligner.LENIENT_EDGE_COST):
        words = known_words(text, self.tokenizer)
        searcher = aligner.Aligner(self.criterion, self.tokenizer, self.labels)
        return build_alignment(reading, words, searcher.find(reading, words, edge_cost), 0.0)


@pytest.mark.parametrize("kind", ["ctc", "asg", "transducer"])
def test_what_only_the_text_or_the_speech_has_is_left_out_and_named(kind):
    speaker = Speaker(kind, error_rate=0.03)
    sentences = [speaker.sentence() for _ in range(60)]
    unwritten, unspoken = {0, 1, 17, 30, 59}, {5, 18, 40, 41, 58}
    spoken = [number for number in range(60) if number not in unspoken]
    reading, starts = speaker.say([sentences[number] for number in spoken])
    text = ". ".join(sentence for n, sentence in enumerate(sentences) if n not in unwritten)
    found = speaker.align(reading, text)

    both = [(sentences[n], start) for n, start in zip(spoken, starts) if n not in unwritten]
    assert found == " ".join(sentence for sentence, _ in both)
    firsts = np.cumsum([0, *(len(sentence.split()) for sentence, _ in both)])[:-1]
    assert [found.words[at].start for at in firsts] == pytest.approx([s for _, s in both], abs=0.05)
    passages = [[5], [18], [40, 41], [58]]
    assert [own.rstrip(".") for own in found.unspoken] == [
        ". ".join(sentences[number] for number in own) for own in passages
    ]
    expected = [starts[spoken.index(number)] for number in (0, 17, 30, 59)]
    assert [start for start, _ in found.untranscribed] == pytest.approx(expected, abs=0.05)


def test_a_weak_model_loses_no_word_of_a_right_text():
    speaker = Speaker(error_rate=0.3)
    sentences = [speaker.sentence() for _ in range(40)]
    found = speaker.align(speaker.say(sentences)[0], " ".join(sentences))
    assert found == " ".join(sentences) and not list(found.omissions())


def test_long_passages_of_other_speech_and_text_are_crossed_in_small_pieces(monkeypatch):
    speaker, sizes, search = Speaker(), [], aligner.states_with_gaps
    monkeypatch.setattr(aligner, "_END_SECONDS", 10)
    monkeypatch.setattr(aligner, "_END_LETTERS", 300)

    def watched(scores, best, spelling, *rest):
        sizes.append((len(best), len(spelling.after)))
        return search(scores, best, spelling, *rest)

    monkeypatch.setattr(aligner, "states_with_gaps", watched)
    first, middle, last, said, written = (
        [speaker.sentence() for _ in range(count)] for count in (4, 3, 4, 150, 150)
    )
    reading, _ = speaker.say(first + said + middle + last)
    found = speaker.align(reading, ". ".join(first + middle + written + last))
    assert found == " ".join(first + middle + last)
    assert np.max(sizes, 0).tolist() < [len(reading) / 8, 2000]


def test_a_text_that_repeats_is_followed_through_each_repeat():
    speaker = Speaker(error_rate=0.05)
    sentences = [speaker.sentence() for _ in range(4)] * 25
    found = speaker.align(speaker.say(sentences)[0], " ".join(sentences))
    assert found == " ".join(sentences)


def test_digits_get_the_speech_between_their_neighbours_and_part_two_stretches():
    speaker = Speaker()
    reading, _ = speaker.say(["abc defg hijk lmnop gab cafe"])
    found = speaker.align(reading, "Abc, defg 1984 gab cafe.")
    assert found.unspellable == ["1984"] and not found.unspoken and not found.untranscribed
    assert found.words[2] == ("1984", pytest.approx(0.86), pytest.approx(1.24), 0)
    assert [[word.original for word in own.words] for own in found.stretches] == [
        ["Abc, ", "defg "],
        ["gab ", "cafe."],
    ]


def test_one_wrong_word_is_doubted_for_training_and_kept_for_its_time():
    speaker = Speaker()
    reading, _ = speaker.say(["abcde fghij klmnk opab cdefg"])
    text = "abcde fghij ea opab cdefg"
    assert speaker.align(reading, text) == text
    assert speaker.align(reading, text, aligner.STRICT_EDGE_COST).unspoken == ["ea"]


@pytest.mark.parametrize("kind", ["ctc", "asg", "transducer"])
@pytest.mark.parametrize("written", ["Mi.", "Mn.", "Den.", "mi ole den"])
def test_a_word_that_is_written_otherwise_than_it_is_said_stays_whole(kind, written):
    speaker = Speaker(kind)
    reading, _ = speaker.say(["abc defg mioleden hijk lmnop"])
    said = speaker.align(reading, "abc defg mioleden hijk lmnop").words[2]
    found = speaker.align(reading, f"abc defg {written} hijk lmnop", aligner.STRICT_EDGE_COST)
    words = [
        (word, place, continues)
        for stretch in found.stretches
        for word, place, continues in zip(stretch.words, stretch.timings, stretch.continues)
    ]
    edges = [edge for s in found.stretches for edge in (s.previous_end, s.next_start)]
    edges += [place.start for _, place, continues in words if not continues]
    assert [edge for edge in edges if said.start < edge < said.end] == []
    assert not any(word.ends_sentence for word, _, _ in words)
    if written in ("Mi.", "Den."):  # The others may as well count as not spoken.
        assert len(found.stretches) == 1 and not list(found.omissions())
        assert (found.words[2].start, found.words[-3].end) == (said.start, said.end)


@pytest.mark.parametrize("seed", range(5))
def test_anchors_are_true_and_near_each_other_under_errors_and_cuts(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(LETTERS[: (5, 17)[seed % 2]], k=20_000))
    origins, place = [], 0
    while place < len(text):
        draw = rng.random()
        origins += [None] * 400 if draw < 0.0005 else [None] if draw < 0.05 else [place]
        place += 400 if draw > 0.9995 else 1 if draw > 0.025 else 0
    heard = "".join(rng.choice(LETTERS) if at is None else text[at] for at in origins)
    anchors = find_anchors(heard, text)
    assert (np.diff(anchors, axis=0) > 0).all() and len(anchors) > len(text) / 4
    assert all(origins[own] is None or abs(origins[own] - at) < 6 for own, at in anchors)
    assert not len(find_anchors(heard, "".join(rng.choices(LETTERS[5:], k=2000)) * (seed % 2)))
