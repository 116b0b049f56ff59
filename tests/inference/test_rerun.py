"""Live speech with a model that cannot stream."""

import itertools
import json
import pickle

import numpy as np
import pytest
import soundfile

import asr
from asr.inference.rerun import RerunStream
from asr.inference.sources import Grid
from asr.text.transcripts import Transcript, Word
from tests.helpers import save_whisper, texts_and_samples, with_pauses

RATE = 1000


class Listener:
    """A model for audio whose samples are their own times. It errs at the audio's edges."""

    def __init__(self, words, seed=0, jitter=0.0, spaced=True):
        self.words, self.rng, self.jitter, self.spaced = (
            words,
            np.random.default_rng(seed),
            jitter,
            spaced,
        )
        self.lengths = []

    def __call__(self, samples):
        first, last = 1000 * float(samples[0]), 1000 * float(samples[-1])
        self.lengths.append(last - first)
        heard = []
        for text, start, end, _ in self.words:
            if start < last and end > first:
                text = text if first <= start and end <= last else f"{text[:1]}?"
                shift = self.rng.uniform(-self.jitter, self.jitter) - first
                word = Word(text, max(start + shift, 0), max(end + shift, 0.001), 1)
                heard.append(word.after(heard[-1]) if heard else word)
        return Transcript(heard, (), [self.spaced or not n for n in range(len(heard))])


def script(
    seed, count=120, pauses=(0.02, 0.05, 0.1, 0.3, 2.0), vocabulary=("no", "yes", "very", "good.")
):
    rng, words, now = np.random.default_rng(seed), [], 0.5
    for _ in range(count):
        words.append(Word(str(rng.choice(vocabulary)), now, now + rng.uniform(0.25, 0.6), 1))
        now = words[-1].end + rng.choice(pauses)
    return words, (np.arange(round(RATE * (now + 0.1))) / RATE / 1000).astype(np.float32)


def states_of(listener, samples, size=100, chunk_seconds=1.0, **settings):
    stream = RerunStream(listener, Grid(RATE, 0.02, 30), RATE, chunk_seconds, 0.8)
    pieces = (samples[start : start + size] for start in range(0, len(samples), size))
    return [*(stream.feed(piece, **settings) for piece in pieces), stream.finish()]


@pytest.mark.parametrize("seed", range(12))
def test_no_word_is_lost_or_repeated_and_final_words_never_change(seed):
    words, samples = script(seed, pauses=(0.02, 0.1, 0.3, 2.0)[: 2 + seed % 3])
    listener = Listener(words, seed, jitter=0.1)
    states = states_of(listener, samples, chunk_seconds=[0.3, 1.0, 2.0, 1.0][seed % 4])
    assert states[-1] == " ".join(word.word for word in words) and not states[-1].partial
    for before, after in itertools.pairwise(states):
        assert after.words[: before.num_final] == before.words[: before.num_final]
        assert after.num_final >= before.num_final
        assert after.utterances[: len(before.utterances)] == before.utterances
    assert all(one.end <= other.start for one, other in itertools.pairwise(states[-1].words))
    assert max(listener.lengths) <= 14.1
    assert max(each.words[-1].end - each.words[0].start for each in states[-1].utterances) < 35


def test_a_word_is_final_once_two_passes_agree_and_a_pause_ends_the_utterance():
    words = [Word("one", 0.1, 0.4, 1), Word("two", 0.8, 1.2, 1), Word("three", 3.2, 3.6, 1)]
    samples = script(0)[1][:4000]
    states = states_of(Listener(words), samples, size=1000)
    assert [(state, state.num_final, len(state.utterances)) for state in states] == [
        ("one t?", 0, 0),
        ("one two", 1, 0),
        ("one two", 2, 1),
        ("one two three", 2, 1),
        ("one two three", 3, 2),
    ]
    assert pickle.loads(pickle.dumps(states[1])).num_final == 1


def test_a_word_that_never_settles_does_not_hold_up_the_rest():
    words, samples = script(0, pauses=(0.05,))
    listener, forms = Listener(words), itertools.cycle(["grey", "gray"])

    def wavering(samples):
        listener.words[3] = words[3]._replace(word=next(forms))
        return listener(samples)

    states = states_of(wavering, samples, size=1000)
    assert states[12].num_final > 10 and len(states[-1].words) == len(words)


def test_the_pieces_change_nothing_unless_the_stream_catches_up():
    words, samples = script(1, count=40)
    whole, small, hasty = Listener(words), Listener(words), Listener(words)
    assert states_of(whole, samples, 10**6)[-1].words == states_of(small, samples, 37)[-1].words
    assert whole.lengths == small.lengths
    assert states_of(hasty, samples, 5000, catch_up=True)[-1] == " ".join(w.word for w in words)
    assert len(hasty.lengths) <= len(samples) // 5000 + 2 < len(whole.lengths)


def test_silence_is_let_go_and_a_script_without_spaces_gets_none():
    words, samples = script(2, count=30, pauses=(0.02, 0.02, 30), vocabulary=list("天地人"))
    listener = Listener(words, spaced=False)
    assert states_of(listener, samples, 1000)[-1] == "".join(word.word for word in words)
    assert max(listener.lengths) <= 14.1


def test_a_trained_model_gives_its_words_live_in_python_and_from_the_command(project, learned):
    texts, clips = texts_and_samples(learned[1])
    samples, spans = with_pauses(clips[:4], 0.001)
    recognizer = asr.Recognizer.load(learned[0])
    stream = recognizer.stream(hotwords=["cab"])
    states = [stream.feed(piece) for piece in np.array_split(samples, 50)]
    assert states[-1].utterances == texts[:3] and stream.finish().utterances == texts[:4]
    for utterance, (start, end) in zip(stream.finish().utterances, spans):
        assert start - 0.1 < utterance.words[0].start < utterance.words[-1].end < end + 0.1
    assert recognizer.stream().finish() == ""

    soundfile.write(path := project.folder / "talk.wav", samples, 16000)
    flags = ["transcribe", "--checkpoint_path", learned[0], "--stream", path]
    assert project.call(*flags).splitlines() == texts[:4]
    rows = [json.loads(line) for line in project.call(*flags, "--format", "json").splitlines()]
    assert all(row["num_final"] == len(row["words"]) for row in rows if row["final"])


def test_whisper_is_told_a_streams_language_and_hotwords(project, corpus):
    project.convert(save_whisper)
    recognizer = asr.Recognizer.load(project.folder / "base", overrides=["decode.beam_size=3"])
    samples, settings = (
        np.tile(texts_and_samples(corpus)[1][0], 9)[:50_000],
        {"language": "cs", "hotwords": ["Čab", "北京"]},
    )
    stream = recognizer.stream(chunk_seconds=4, **settings)
    stream.feed(samples)
    assert stream.finish().words == recognizer.transcribe(samples, **settings).words != []
    assert stream.finish().utterances[0].language == ("cs", "given")
    with pytest.raises(asr.InputError, match="no token for the language"):
        recognizer.stream(language="xx")
