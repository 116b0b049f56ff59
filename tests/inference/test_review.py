"""Which words stand and which parts are run again, for a model's output that the test writes."""

import numpy as np
import pytest
import torch

import asr
from asr.data import Audio, audio
from asr.data.audio.synthesis import Voice, speak
from asr.decoding.paths import Labels
from asr.decoding.words import WordFinder, WordTimer
from asr.inference.review import Review
from asr.inference.sound import Sound
from tests.helpers import passage_of, read_rows

LABELS = Labels("▁ab", silent=3)
FRAME = 0.02


def digits(seed, count):
    rng = np.random.default_rng(seed)
    words = ["zero", "two", "five", "six", "nine"]
    return [speak(list(rng.choice(words, 3)), Voice.draw(rng), rng) for _ in range(count)]


def pink(size, seed=0, rate=16000):
    white = np.fft.rfft(np.random.default_rng(seed).standard_normal(size))
    noise = np.fft.irfft(white / np.fft.rfftfreq(size, 1 / rate).clip(50) ** 0.5, size)
    return noise / noise.std()


def review(samples, confidence, rate=16000, path=None):
    """By default the model has written the word `ab` every 0.4 s."""
    num_frames = round(len(samples) / rate / FRAME)
    path = np.resize([3] * 8 + [1, 3, 3, 2, 0] + [3] * 7, num_frames) if path is None else path
    passage = passage_of(LABELS, path, np.full(num_frames, np.log(confidence)))
    return Review(passage, Sound.of(samples.astype(np.float32), rate), WordFinder(LABELS.tokens))


def text_of(reviewed):
    return WordTimer(LABELS.tokens).transcript(reviewed.passages()).split()


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("seconds", [0.4, 3, 40])
def test_words_in_zeros_hiss_and_hum_go_at_any_length_or_level(rate, seconds):
    size = round(seconds * rate)
    white = np.random.default_rng(0).normal(0, 1, size)
    hum = np.sin(np.arange(size) * 2 * np.pi * 60 / rate) + white / 100
    ticking = white / 1000 + (np.arange(size) % rate == 999)
    for sound in [white / 5, white / 1e4, pink(size, rate=rate) / 100, hum / 10, ticking]:
        assert review(sound, 0.8, rate).passages() == []
    for constant in (np.zeros(size), np.full(size, 0.125)):
        assert review(constant, 1.0, rate).passages() == []


def test_a_steady_sound_keeps_the_words_that_the_model_is_sure_of():
    note = np.sin(np.arange(32000) / 5) / 5
    assert len(text_of(review(note, 0.9999))) == 5 and text_of(review(note, 0.9)) == []


@pytest.mark.parametrize("decibels", [0, -5, -8])
def test_speech_under_louder_noise_keeps_its_words(decibels):
    for seed, clip in enumerate(digits(1, 20)):
        noisy = clip + pink(len(clip), seed) * clip.std() * 10 ** (-decibels / 20)
        reviewed = review(noisy, 0.9)
        assert text_of(reviewed) == text_of(review(clip, 0.9)) != []


def test_words_beside_speech_stay_and_those_far_from_it_go():
    (clip,) = digits(2, 1)
    samples = np.pad(clip, 64000) + pink(len(clip) + 128000) / 1000
    starts = [
        (part.first_frame + frame) * FRAME
        for part in review(samples, 0.7).passages()
        for frame in part.hypothesis.starts[part.hypothesis.tokens == 1]
    ]
    assert 3.6 < starts[0] < 4.3 and starts[-1] == pytest.approx(4 + len(clip) / 16000, abs=0.5)
    np.testing.assert_allclose(np.diff(starts), 0.4)


def test_no_word_spans_a_pause():
    first, second = digits(3, 2)
    samples = np.concatenate([first, np.zeros(16000), second])
    path = np.full(round(len(samples) / 320), 3)
    path[[20, -20]] = 1, 2
    assert text_of(review(samples, 0.99, path=path)) == ["a", "b"]
    assert text_of(review(np.concatenate([first, first[:16000], second]), 0.99, path=path)) == [
        "ab"
    ]


@pytest.mark.parametrize("level", [0, 1e-4, 3e-3, 3e-2])
def test_an_unsure_model_gets_the_speech_between_long_pauses_again(level):
    clips, pause = digits(0, 6), np.random.default_rng(0).normal(0, level, 24000)
    pieces = [piece for clip in clips for piece in (pause, clip)]
    bounds = np.cumsum([len(piece) for piece in pieces]).reshape(-1, 2) / 16000
    samples = np.concatenate(pieces)
    path = np.full(round(len(samples) / 320), 3)
    for middle in bounds.mean(1):
        path[round(middle / FRAME) :][:2] = 1, 0
    unsure, sure = review(samples, 0.7), review(samples, 0.99, path=path)
    found = np.array(unsure.parts_to_repeat(cuts_at_pauses=True)) * FRAME - bounds
    assert abs(found).max() < 0.3
    for clip, (late, longer) in zip(clips, found):
        # A clip starts and ends with a background of its own.
        audible = np.flatnonzero(abs(clip) > 2 * abs(clip[:800]).max()) / 16000
        assert late < audible[0] + FRAME and len(clip) / 16000 + longer > audible[-1] - FRAME
    assert sure.parts_to_repeat(True) == unsure.parts_to_repeat(False) == []


def test_quiet_speech_beside_loud_speech_is_run_again_by_itself():
    clips = [clip / abs(clip).max() * gain for clip, gain in zip(digits(2, 6), [0.5, 0.015] * 3)]
    ends = np.cumsum([len(clip) for clip in clips]) / 16000
    parts = np.array(review(np.concatenate(clips), 0.99).parts_to_repeat(cuts_at_pauses=False))
    np.testing.assert_allclose(parts[:, 1] * FRAME, ends, atol=0.25)
    assert parts[0, 0] == 0 and (parts[1:, 0] == parts[:-1, 1]).all()


def test_silero_leaves_out_most_music_and_keeps_quiet_speech(shared, learned):
    pytest.importorskip("silero_vad")
    rows = read_rows(shared / "librispeech/validation.json")[:8:7]
    loud, quiet = (audio.load(Audio(str(shared / "librispeech" / r["audio"])), 16000) for r in rows)
    notes = np.repeat(np.random.default_rng(0).uniform(0.1, 0.4, 20), 4000)
    recording = np.concatenate([loud, 0.1 * np.sin(notes.cumsum()), quiet / 30]).astype(np.float32)
    music = len(loud) / 16000 + np.array([0.5, 4.5])

    def heard(vad):
        cutter = asr.Recognizer.load(learned[0], vad=vad, window_seconds=60).cutter
        (window,) = cutter.source(recording).windows
        spans = [(clip.row.first_frame * FRAME, clip.row.end_seconds) for clip in window.clips]
        times = np.concatenate([np.arange(*span, FRAME) for span in spans])
        return np.histogram(times, [0, *music, 99])[0] * FRAME

    torch.set_num_threads(2)
    try:
        with_vad, without = heard("silero"), heard(None)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert with_vad[1] < 2 and without[1] > 3.9  # It takes the start of a few notes for speech.
    assert with_vad[0] > len(loud) / 16000 - 1.5 and with_vad[2] > len(quiet) / 16000 - 1.5
    with pytest.raises(asr.InputError, match="silero"):
        asr.Recognizer.load(learned[0], vad="other")
