"""Where recordings are cut, on tones, on synthetic digits and on real speech."""

import numpy as np
import pytest
import torch

import asr
from asr.data import Audio, audio
from asr.data.audio.synthesis import Voice, speak
from asr.inference.cutting.sound import without_clicks
from asr.inference.cutting.windows import cut_windows
from tests.helpers import read_rows, texts_and_samples, with_pauses

CLICK = np.resize([0.9, -0.9], 160)


def digits(seed, count):
    rng = np.random.default_rng(seed)
    words = ["zero", "two", "five", "six", "nine"]
    return [speak(list(rng.choice(words, 3)), Voice.draw(rng), rng) for _ in range(count)]


def spans(recording, seconds=6):
    windows = cut_windows([recording.astype(np.float32)], 16000, seconds)
    return np.array([(w.start, w.start + len(w.samples) / 16000) for w in windows])


def test_minutes_of_hiss_or_silence_give_the_model_nothing_to_imagine(corpus):
    clip, rng = texts_and_samples(corpus)[1][0], np.random.default_rng(0)
    parts = [rng.normal(0, 0.001, 16000 * 60), clip, np.zeros(16000 * 60)]
    (window,) = cut_windows(parts, 16000, 6)
    assert window.start == pytest.approx(59.75, abs=0.02) and len(window.samples) < len(clip) + 4400


def test_windows_end_in_pauses_and_lose_no_quiet_speaker(corpus):
    clips = [
        clip * gain for clip, gain in zip(texts_and_samples(corpus)[1] * 3, [1, 0.02, 0.3] * 4)
    ]
    recording, bounds = with_pauses(clips, 0.0003)
    found = [
        (w.start, w.start + len(w.samples) / 16000) for w in cut_windows([recording], 16000, 6)
    ]
    wanted = np.add(bounds, [-0.25, 0.25]).clip(max=bounds.max())
    np.testing.assert_allclose(found, wanted, atol=0.03)


def test_windows_cover_unbroken_sound_once_and_hold_little_of_it():
    rng, taken = np.random.default_rng(0), []

    def blocks():
        for second in range(300):
            taken.append(second)
            yield rng.normal(0, 0.1, 8000) * (1.2 + np.sin(np.arange(8000) * np.pi / 1000))

    reached = -np.inf
    for window in cut_windows(blocks(), 8000, 10):
        end = window.start + len(window.samples) / 8000
        assert window.keep[0] == reached and end - window.start <= 10
        assert len(taken) - window.start <= 22
        assert window.start <= max(reached - 0.9, 0) and (window.keep[1] + 0.9 <= end or end == 300)
        reached = window.keep[1]
    assert reached == np.inf and end == 300


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("seconds", [0.2, 3, 60])
def test_zeros_hiss_and_hum_have_no_window_at_any_length_or_level(rate, seconds):
    size = round(seconds * rate)
    white = np.random.default_rng(0).normal(0, 1, size)
    rumble = np.fft.irfft(np.fft.rfft(white) / np.linspace(0.005, 1, size // 2 + 1) ** 0.5)
    hum = np.sin(np.arange(size) * 2 * np.pi * 60 / rate) + white / 100
    ticking = white / 1000 + (np.arange(size) % rate == 999)
    steady = [white / 5, white / 1e4, rumble / 100, hum / 10, ticking] if seconds > 1 else []
    for sound in [np.zeros(size), np.full(size, 0.1), *steady]:
        assert list(cut_windows([sound.astype(np.float32)], rate, 6)) == []


@pytest.mark.parametrize("level", [0, 1e-4, 3e-3, 3e-2])
def test_no_speech_is_lost_beside_a_pause_of_any_level(level):
    clips = [clip * gain for clip, gain in zip(digits(0, 12), [1, 0.03] * 6)]
    recording, bounds = with_pauses(clips, level)
    found = spans(recording) - bounds
    assert abs(found).max() < 0.3
    for clip, (late, longer) in zip(clips, found):
        # A clip starts and ends with a background of its own.
        audible = np.flatnonzero(abs(clip) > 2 * abs(clip[:800]).max()) / 16000
        assert late < audible[0] and len(clip) / 16000 + longer > audible[-1]
    if level < 1e-3:  # A pause that is unlike that background stays out.
        assert np.median(abs(found)) < 0.02


def test_without_long_pauses_windows_end_in_the_short_ones():
    clips, gap = digits(4, 12), np.random.default_rng(0).normal(0, 3e-4, 5600)
    found = spans(np.concatenate([part for clip in clips for part in (clip, gap)]))
    middles = (np.cumsum([len(clip) + len(gap) for clip in clips]) - len(gap) / 2) / 16000
    assert len(found) >= 9 and np.allclose(found[1:, 0], found[:-1, 1])
    assert abs(found[:-1, 1, None] - middles).min(1).max() < 0.25


def test_speech_in_loud_noise_and_a_held_vowel_are_kept():
    rng, (clip,) = np.random.default_rng(0), digits(1, 1)
    noisy = np.pad(clip, 80000) + rng.normal(0, clip.std(), len(clip) + 160000)
    ((start, end),) = spans(noisy)
    assert 4.5 < start < 5.25 and end > 4.8 + len(clip) / 16000

    vowel = np.sin(np.arange(9000) / 5) / 5
    ((start, end),) = spans(np.pad(np.concatenate([vowel, clip, vowel]), 80000))
    assert start <= 5.01 and end >= 4.99 + (len(clip) + 18000) / 16000


@pytest.mark.parametrize("seconds", [6, 60])
def test_quiet_speech_gets_a_window_of_its_own_without_a_pause(seconds):
    clips = [clip / abs(clip).max() * gain for clip, gain in zip(digits(2, 8), [0.5, 0.015] * 4)]
    ends = np.cumsum([len(clip) for clip in clips]) / 16000
    np.testing.assert_allclose(spans(np.concatenate(clips), seconds)[:, 1], ends, atol=0.2)


def test_a_click_is_turned_down_and_speech_is_left_alone():
    for clip in digits(3, 5):
        quiet = (clip / 50).astype(np.float32)
        assert without_clicks(quiet, 16000) is quiet
        clicked = quiet.copy()
        clicked[7050:7210] = CLICK
        mended = without_clicks(clicked, 16000)
        assert abs(mended[7050:7210]).max() < abs(quiet).max()
        assert (abs(np.flatnonzero(mended != quiet) - 7130) < 400).all()


def read_speech(shared, count):
    rows = read_rows(shared / "librispeech/validation.json")[::7][:count]
    return [audio.load(Audio(str(shared / "librispeech" / row["audio"])), 16000) for row in rows]


def test_real_utterances_stay_whole(shared):
    for clip in read_speech(shared, 30):
        (window,) = cut_windows([clip], 16000, 40)
        assert np.array_equal(window.samples, clip)


def test_silero_leaves_out_most_music_and_keeps_quiet_speech(shared, learned):
    pytest.importorskip("silero_vad")
    loud, quiet = read_speech(shared, 2)
    notes = np.repeat(np.random.default_rng(0).uniform(0.1, 0.4, 20), 4000)
    tune = 0.1 * np.sin(notes.cumsum())
    recording = np.concatenate([loud, tune, quiet / 30]).astype(np.float32)
    music = len(loud) / 16000 + np.array([0.5, 4.5])

    def heard(vad):
        encoder = asr.Recognizer.load(learned[0], vad=vad, window_seconds=60)._encoder
        times = np.concatenate(
            [w.times[:, 0] for w in encoder.encode([recording], None, None) if w]
        )
        return np.histogram(times, [0, *music, 99])[0] * 0.02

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


def test_silence_gives_no_words_and_no_alignment(learned):
    recognizer = asr.Recognizer.load(learned[0])
    assert recognizer.transcribe(np.zeros(48000)) == ""
    with pytest.raises(asr.InputError, match="no speech"):
        recognizer.align(np.zeros(48000), "ab")
