"""Whisper and Parakeet invent no text and lose no passage, with scripted and real decoders."""

import itertools

import numpy as np
import pytest

import asr
from asr.data import Audio, audio
from asr.decoding.hypothesis import Hypothesis, Writing
from asr.inference.route import Route
from asr.inference.sound import Sound
from asr.support.runs import runs_of
from asr.text.normalised import normalised_scores
from asr.text.transcripts import Language
from tests.helpers import load_task, read_rows, save_published, save_whisper

RATE = 16000


def speech(count, rng):
    """Words of 0.3 s, each a swelling tone whose pitch is its number, and faint pauses."""
    time = np.arange(4800)
    words = [
        np.sin(time * (0.2 + 0.02 * n)) * np.sin(time * np.pi / 4800) / 3 for n in range(count)
    ]
    parts = [np.pad(word, rng.integers(1300, 2500)) for word in words]
    samples = np.concatenate(parts)
    return (samples + rng.normal(0, 1e-4, len(samples))).astype(np.float32)


def heard(samples):
    """Each tone's number, first frame and last frame."""
    for first, last in runs_of(Sound.of(samples, RATE).levels > -60):
        tone = samples[first * 320 : last * 320]
        pitch = abs(np.fft.rfft(tone, 2**14)).argmax() * 2 * np.pi / 2**14
        yield round((pitch - 0.2) / 0.02), first, last


@pytest.fixture
def transcribe(project, monkeypatch, request):
    """Runs the route with a decoder that hears the tones, and then makes a given mistake."""
    is_whisper = not hasattr(request, "param")
    project.convert(save_whisper if is_whisper else lambda to: save_published(to, request.param))
    task = load_task(project.folder / "base")
    monkeypatch.setattr(task.frontend, "window_seconds", 12.0 if is_whisper else None)
    steps = round(task.frame_seconds() / 0.02)
    tokens = [f"▁{n}" for n in range(100)]
    monkeypatch.setattr(task.tokenizer, "tokens", tokens)

    def transcribe(samples, mistake):
        def write(example):
            words = [(n, first // steps, last // steps) for n, first, last in heard(example.inputs)]
            words, changes = mistake(words, example.seconds)
            language = Language(
                example.language or "cs", "given" if example.language else "detected"
            )
            writing = Writing(
                language, *(changes.get(key, 0) for key in ("no_speech", "unheard", "loops"))
            )
            columns = np.array(words, int).reshape(-1, 3).T
            scores = np.full(len(words), changes.get("score", -0.3 if is_whisper else -0.05))
            return Hypothesis(*columns, scores, writing=writing if is_whisper else None)

        decoder = lambda _, __, examples: [write(example) for example in examples].copy  # noqa: E731
        monkeypatch.setattr(task, "pool_decoder", lambda _: decoder)
        route = Route(task, 12.0)
        (decoded,) = map(list, route.run([route.cutter.source(samples)], 1))
        assert all(a.first_frame + len(a) <= b.first_frame for a, b in itertools.pairwise(decoded))
        assert not is_whisper or {p.hypothesis.writing.language for p in decoded} <= {
            ("cs", "detected")
        }
        return [token for passage in decoded for token in passage.hypothesis.tokens.tolist()]

    return transcribe


def test_a_long_recording_has_each_word_once_whatever_the_decoder_skips(transcribe):
    mistakes = [
        lambda words, _: (words, {}),
        lambda words, seconds: (words[:2] + words[9:] if len(words) > 9 else words, {}),
        lambda words, seconds: (words[:-7] if len(words) > 9 else words, {}),
        lambda words, seconds: (words[7:] if len(words) > 9 else words, {}),
        lambda words, seconds: ([] if seconds > 7.9 else words, {}),
        lambda words, seconds: (words[:1] * 3, {"unheard": True}) if seconds > 7.9 else (words, {}),
        lambda words, seconds: (words[:1], {"loops": True}) if seconds > 4 else (words, {}),
    ]
    for seed, mistake in enumerate(mistakes):
        samples = speech(70, np.random.default_rng(seed))
        assert transcribe(samples, mistake) == list(range(70)), seed


@pytest.mark.parametrize("transcribe", ["TDT"], indirect=True)
def test_what_a_published_transducer_skips_is_read_again_and_kept_if_it_is_sure(transcribe):
    rng = np.random.default_rng(0)
    for mistake in [
        lambda words, seconds: (words[:2] + words[9:] if len(words) > 9 else words, {}),
        lambda words, seconds: (words[:-7] if len(words) > 9 else words, {}),
        lambda words, seconds: ([] if seconds > 4.5 else words, {}),
    ]:
        for count in (16, 50):
            assert transcribe(speech(count, rng), mistake) == list(range(count))

    def doubting(words, seconds):
        return (words[:3], {}) if words[0][0] == 0 else (words, {"score": -0.35})

    assert transcribe(speech(16, rng), doubting) == [0, 1, 2]


def test_a_second_pass_must_be_sure_and_a_short_recording_gets_one_only_for_a_loop(transcribe):
    rng = np.random.default_rng(0)

    def doubting(words, seconds):
        return (words[:3], {}) if words[0][0] == 0 else (words, {"score": -1.5})

    found = transcribe(speech(70, rng), doubting)
    assert found[:3] == [0, 1, 2] and found[3:] == list(range(found[3], 70)) and found[3] > 12
    assert transcribe(speech(16, rng), lambda words, _: (words[:3], {})) == [0, 1, 2]
    assert transcribe(speech(16, rng), lambda w, _: (w, {"loops": len(w) > 15})) == list(range(16))
    assert transcribe(speech(16, rng), lambda w, _: (w, {"no_speech": 0.9, "score": -1.5})) == []
    assert len(transcribe(speech(16, rng), lambda w, _: (w, {"no_speech": 0.9}))) == 16


@pytest.mark.parametrize("count", [2, 3, 5, 7])
def test_the_words_after_a_loop_are_kept_in_a_clip_too_short_to_halve(transcribe, count):
    def looping(words, seconds):
        assert seconds < 4
        return (words[:1], {"loops": True}) if words[0][0] == 0 else (words, {})

    assert transcribe(speech(count, np.random.default_rng(0)), looping) == list(range(count))


@pytest.mark.parametrize("level", [0, 1e-3, 0.1])
def test_what_is_written_for_silence_goes(transcribe, level):
    hiss = np.random.default_rng(0).normal(0, level, 30 * RATE).astype(np.float32)
    for loops in (False, True):
        assert transcribe(hiss, lambda *_, x=loops: ([(1, 3, 9), (2, 9, 20)], {"loops": x})) == []


@pytest.mark.slow
def test_whisper_tiny_reads_a_long_recording_and_nothing_in_its_pause(project, shared):
    pytest.importorskip("transformers")
    project.call("convert", "--model", "openai/whisper-tiny", "--output", project.folder / "run")
    recognizer = asr.Recognizer.load(project.folder / "run", precision="fp32")
    rows = read_rows(shared / "librispeech/validation.json")[:6]
    clips = [audio.load(Audio(str(shared / "librispeech" / row["audio"])), RATE) for row in rows]
    hiss = np.random.default_rng(0).normal(0, 0.01, 45 * RATE).astype(np.float32)
    transcript = recognizer.transcribe(np.concatenate([*clips[:3], hiss, *clips[3:]]))
    reference, start = " ".join(row["text"] for row in rows), sum(map(len, clips[:3])) / RATE
    assert normalised_scores([(reference, transcript)], "en", True)["wer"] < 20
    assert transcript.language == ("en", "detected")
    assert not [word for word in transcript.words if start + 0.2 < word.end < start + 45]
    after = next(word for word in transcript.words if word.end > start + 45)
    assert after.word.upper() == rows[3]["text"].split()[0] and 0 < after.start - start - 44.9 < 0.8
    time = np.arange(9 * RATE)
    melody = sum(
        np.sin(time * pitch) * np.sin(time / 900 + 9 * pitch) ** 8 for pitch in (0.1, 0.15)
    )
    bursts = 9 * hiss[: len(time)] * (np.sin(time / 2500) > 0.3)
    assert list(recognizer.transcribe_many([melody / 5, bursts], language="cs")) == ["", ""]
