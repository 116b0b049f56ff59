import sys

import numpy as np
import pytest
import soundfile
import torch

from asr.data import Audio, audio
from asr.data.audio.resampling import Resampler
from asr.exports.resampler import PolyphaseResampler
from asr.support.errors import InputError

SHAPES = {
    "sphere/123_1pcle_shn.sph": (37120, 20000),
    "sphere/example3.sph": (46242, 16000),
    "wav/p286_011.wav": (324960, 48000),
    "wav/stereo_24bit.WAV": (17833, 16000),
    "wav/mono_float64.wav": (22, 44100),
    "wav/test-8000Hz-le-1ch-1byte-ulaw.wav": (9, 8000),
    "wav/test-8000Hz-le-2ch-1byteu.wav": (800, 8000),
    "wav/test-44100Hz-2ch-32bit-float-be.wav": (441, 44100),
    "wav/test-44100Hz-le-1ch-4bytes-rf64.wav": (4410, 44100),
    "compressed/common_voice_en_651325.mp3": (114048, 48000),
    "compressed/stereo.mp3": (8000, 8000),
    "compressed/stereo.opus": (8043, 8000),
    "compressed/test_stereo.ogg": (24576, 48000),
    "compressed/testing.m4a": (141312, 44100),
}


@pytest.mark.parametrize("name", SHAPES)
def test_public_samples_decode_whole_and_in_segments(shared, open_data, name):
    path = str(shared / "formats/audio" / name)
    samples, rate = audio.decode(Audio(path))
    assert (len(samples), rate) == SHAPES[name]
    assert (
        open_data(shared / "an4")
        .frontend.utterance_features(audio.load(Audio(path), 16000))
        .isfinite()
        .all()
    )
    start, count = len(samples) // 2, len(samples) // 4
    segment, _ = audio.decode(Audio(path, start / rate, count / rate))
    np.testing.assert_allclose(
        segment, samples[start : start + count], atol=0.02 if "compressed" in name else 0
    )


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("sphere/123_1pcle_shn.sph", "sphere/123_1pcle.wav"),
        ("sphere/123_2ulaw_shn.sph", "sphere/123_2ulaw.wav"),
        ("sphere/123_2alaw.sph", "sphere/123_2alaw.wav"),
        ("wav/cold_corpus_24bit.wav", "wav/cold_corpus.wav"),
        ("wav/cold_corpus_32bit_float.wav", "wav/cold_corpus.wav"),
    ],
)
def test_lossless_twins_are_equal_channel_for_channel(shared, name, twin):
    folder = shared / "formats/audio"
    for channel, expected in enumerate(soundfile.read(folder / twin, always_2d=True)[0].T):
        np.testing.assert_array_equal(
            audio.decode(Audio(str(folder / name), channel=channel))[0], expected
        )


@pytest.mark.parametrize("rate", [8000, 22050, 44101, 48000])
def test_channels_are_mixed_and_a_tone_keeps_its_pitch(tmp_path, rate):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(tmp_path / "a.wav", np.stack([0.8 * tone, 0.2 * tone], 1), rate)
    samples = audio.load(Audio(str(tmp_path / "a.wav")), 16000)
    assert len(samples) == pytest.approx(16000, abs=2)
    assert abs(np.fft.rfft(samples)).argmax() == 440
    assert samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.01)


@pytest.mark.parametrize(("rate", "new_rate"), [(8000, 16000), (44100, 16000), (17600, 16000)])
def test_resampling_keeps_a_tones_phase_and_removes_what_would_alias(rate, new_rate):
    def tone(hz, rate):
        return np.sin(2 * np.pi * hz * np.arange(rate // 2) / rate, dtype=np.float64)

    too_high = tone(12000, rate) if rate > 24000 else 0
    found = audio.resample((tone(1234, rate) + too_high).astype(np.float32), rate, new_rate)
    np.testing.assert_allclose(found[100:-100], tone(1234, new_rate)[100:-100], atol=2e-3)


@pytest.mark.parametrize("rate", [22050, 44100, 48000])
def test_a_tone_just_above_the_new_rates_limit_is_gone(rate):
    tone = np.sin(2 * np.pi * 8300 * np.arange(rate) / rate).astype(np.float32)
    assert 20 * np.log10(audio.resample(tone, rate, 16000)[500:-500].std() / tone.std()) < -90


@pytest.mark.parametrize("seed", range(8))
def test_pieces_and_an_exports_convolution_resample_as_a_whole_recording_does(seed):
    rng = np.random.default_rng(seed)
    rate, new_rate = map(int, rng.choice([8000, 16000, 22050, 44100, 48000], 2, replace=False))
    samples = rng.normal(0, 0.1, rng.integers(10, 20_000)).astype(np.float32)
    whole, stream = audio.resample(samples, rate, new_rate), Resampler(rate, new_rate)
    pieces = np.split(samples, np.sort(rng.integers(0, len(samples), 9)))
    streamed = np.concatenate([*map(stream.feed, pieces), stream.finish()])
    convolved = PolyphaseResampler(rate, new_rate)(torch.from_numpy(samples)[None])[0]
    np.testing.assert_allclose(streamed, whole, atol=1e-6)
    inner = slice(20, len(whole) - 1)
    np.testing.assert_allclose(convolved[inner], whole[inner], atol=1e-4)
    assert abs(len(convolved) - len(whole)) <= 1
    assert len(audio.resample(samples[:1], rate, new_rate)) >= 1


@pytest.mark.parametrize("channels", [2, 3, 6])
def test_channels_mix_to_their_mean(channels):
    samples = np.random.default_rng(channels).normal(0, 0.1, (999, channels)).astype(np.float32)
    mixed = audio.to_mono(samples, "noise")
    np.testing.assert_allclose(mixed, samples.mean(1), atol=1e-7)
    assert mixed.dtype == np.float32


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "NIST", "MP3", "OGG"])
def test_a_file_that_is_cut_short_is_never_read_as_a_shorter_one(tmp_path, kind):
    path = tmp_path / "a"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, 80000), 16000, format=kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(audio.AudioError, match="cut short"):
        audio.decode(Audio(str(path)))


def test_a_segment_is_read_without_the_rest_and_may_end_a_millisecond_late(tmp_path):
    path = tmp_path / "long.wav"
    with soundfile.SoundFile(path, "w", 1000, 1, "FLOAT") as file:
        file.write(np.full(1000 * 3600 * 5, np.nan, np.float32))
        file.write(np.full(1000, 0.5))
    assert audio.decode(Audio(str(path), 3600 * 5, 1.011))[0].tolist() == [0.5] * 1000
    assert audio.probe(Audio(str(path))).seconds == 3600 * 5 + 1


def test_without_the_extra_the_message_says_how_to_get_it(shared, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"\.\[ffmpeg\]"):
        audio.decode(Audio(str(shared / "formats/audio/compressed/testing.m4a")))
