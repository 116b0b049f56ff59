"""Cues, checked by their own rules and by the libraries and the player that read them."""

import html
import io
import itertools
import random
import re

import pytest
from rich.cells import cell_len

from asr.reporting.subtitles import as_srt, as_vtt, cues_of
from asr.support.defaults import SubtitleStyle
from asr.text.sentences import sentence_ends
from asr.text.transcripts import Transcript, Word


def spoken(text, seconds_a_letter=0.06, after=5.0):
    """`|` is a pause of 0.6 s."""
    words, now = [], 0.0
    for word in text.split():
        if word != "|":
            words.append(Word(word, round(now, 3), round(now + seconds_a_letter * len(word), 3), 1))
        now += 0.6 if word == "|" else seconds_a_letter * len(word) + 0.04
    transcript = Transcript(words)
    transcript.seconds = now + after
    return transcript


def texts(text, **style):
    return [" / ".join(cue.lines) for cue in cues_of(spoken(text), SubtitleStyle(**style))]


def test_cues_break_at_sentences_then_at_clauses_then_at_pauses():
    assert texts("Das stimmt. Wir fahren morgen früh. Kommst du mit?") == [
        "Das stimmt.",
        "Wir fahren morgen früh.",
        "Kommst du mit?",
    ]
    clauses = "When the rain had finally stopped over the northern hills, "
    clauses += "the children ran outside and played in the deep puddles."
    assert [cue.replace(" /", "") for cue in texts(clauses)] == [
        "When the rain had finally stopped over the northern hills,",
        "the children ran outside and played in the deep puddles.",
    ]
    assert texts("one two three four | five six seven eight nine ten eleven", lines=1) == [
        "one two three four",
        "five six seven eight nine ten eleven",
    ]
    assert texts("If you want to come, bring your own boots and a coat.") == [
        "If you want to come, / bring your own boots and a coat."
    ]


@pytest.mark.parametrize(
    ("text", "last_words"),
    [
        ("Ask Dr. Smith or J. Doe. No. Go", ["Doe.", "No."]),
        ("Am 3. Mai kam z.B. Ute. Es war ca. zehn.", ["Ute.", "zehn."]),
        ("It was 1984. | Then „Yes!“ Well… maybe", ["1984.", "„Yes!“", "Well…"]),
        ("all in lower case. it goes on", ["case."]),
        ("यह ठीक है। हाँ", ["है।"]),
    ],
)
def test_an_abbreviation_ends_no_sentence(text, last_words):
    words = spoken(text).words
    assert [word.word for word, ends in zip(words, sentence_ends(words)) if ends] == last_words


def test_a_short_cue_stays_while_there_is_time_and_one_that_would_flash_is_joined():
    (cue,) = cues_of(spoken("Yes."), SubtitleStyle())
    assert (cue.start, cue.end) == (0, 1)
    assert cues_of(spoken("Yes.", after=0.1), SubtitleStyle())[0].end == 0.38
    assert texts("Oh. That is good news for all.") == ["Oh. That is good news for all."]


def test_a_known_texts_sentences_count_though_the_run_writes_no_marks():
    transcript = spoken("we are home now come in and sit")
    transcript.sentence_ends = [word.word == "now" for word in transcript.words]
    assert [cue.lines for cue in cues_of(transcript, SubtitleStyle())] == [
        ["we are home now"],
        ["come in and sit"],
    ]


@pytest.mark.parametrize("seed", range(30))
def test_any_transcript_keeps_its_words_within_the_limits(seed):
    rng, words, now = random.Random(seed), [], 0.0
    for _ in range(rng.randint(1, 150)):
        text = rng.choice("Aa語") * rng.randint(2, 14) + rng.choice([*"?!,;", *[""] * 20])
        start = round(now + rng.choice([0, 0, 0, 0.1, 0.5, 4]), 3)
        words.append(Word(text, start, now := round(start + rng.uniform(0.05, 1.2), 3), 1))
    transcript = Transcript(words)
    transcript.seconds = now + rng.random()
    style = SubtitleStyle(
        rng.randint(10, 60), rng.randint(1, 3), rng.uniform(0, 2), rng.randint(2, 9)
    )
    cues = cues_of(transcript, style)
    assert " ".join(line for cue in cues for line in cue.lines) == transcript
    assert all(one.end <= other.start for one, other in itertools.pairwise(cues))
    assert cues[-1].end <= transcript.seconds + 1e-3
    for cue in cues:
        inside = words[cue.words]
        assert cue.start == inside[0].start and cue.end >= inside[-1].end
        assert cue.end - cue.start <= style.max_cue_seconds + 1e-3 and len(cue.lines) <= style.lines
        assert all(cell_len(line) <= style.line_length or " " not in line for line in cue.lines)
        assert all(b.start - a.end < 4 for a, b in itertools.pairwise(inside))


@pytest.mark.parametrize("write", [as_srt, as_vtt])
def test_a_player_loses_no_word_as_markup(write):
    av = pytest.importorskip("av")
    text = r"<unk> {laugh} <b>old if one < two > three --> R&D {\an8}top C:\New [noise] 12"
    content = write(cues_of(spoken(text), SubtitleStyle(line_length=200, max_cue_seconds=60)))
    with av.open(
        io.BytesIO(content.encode()), format="srt" if write is as_srt else "webvtt"
    ) as file:
        packets = [packet for packet in file.demux() if packet.size]
        shown = " ".join(each.dialogue.decode() for packet in packets for each in packet.decode())
    assert re.findall(r"\w+", shown) == re.findall(r"\w+", text)
    assert write is as_srt or html.unescape(content).splitlines()[3] == text


def test_no_words_give_no_cues():
    assert as_vtt(cues_of(Transcript([]), SubtitleStyle())) == "WEBVTT\n\n"
