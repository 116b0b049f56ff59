import numpy as np
import pytest

from asr.data.audio.mixing import Mixer, to_mono


def sound(rng, size):
    return (rng.normal(0, 0.1, size) * np.sin(np.arange(size) / 900)).astype(np.float32)


@pytest.mark.parametrize("seed", range(20))
def test_pieces_of_any_size_mix_as_the_whole_does(seed):
    rng = np.random.default_rng(seed)
    size = int(10 ** rng.uniform(0, 5.6))
    first = sound(rng, size) * rng.choice([1, 2**15])
    turning = np.where(np.arange(size) < size // 8, 1, -1)
    others = [[], [sound(rng, size)], [-first], [first * turning]][seed % 4]
    samples = np.stack([first, *others], 1).astype(np.float32)
    samples[rng.integers(0, size, 3), 0] = rng.choice([0, 99, -1e20], 3)
    mixer, cuts = Mixer("a stream"), np.sort(rng.integers(0, size + 1, rng.integers(1, 400)))
    pieces = [*map(mixer.feed, np.split(samples, cuts)), mixer.finish()]
    np.testing.assert_array_equal(np.concatenate(pieces), to_mono(samples, "a file"))


def test_channels_that_cancel_give_the_first_also_late_in_a_recording():
    first = sound(np.random.default_rng(0), 16000 * 40)
    second = np.where(np.arange(len(first)) < 16000 * 20, first / 2, -first)
    mono = to_mono(np.stack([first, second], 1), "a file")
    np.testing.assert_allclose(mono[: 16000 * 20], 0.75 * first[: 16000 * 20], atol=1e-7)
    np.testing.assert_array_equal(mono[16000 * 30 :], first[16000 * 30 :])


@pytest.mark.parametrize("scale", [1, 2**15, 2**31])
def test_only_absurd_samples_change_at_any_scale(scale):
    samples = sound(np.random.default_rng(0), 9000) * np.float32(scale)
    spiked = samples.copy()
    spiked[[0, 4000, 8999]], samples[[0, 4000, 8999]] = 1e3 * scale, 0
    np.testing.assert_array_equal(to_mono(spiked[:, None], "a file"), samples)


def test_ordinary_mono_samples_never_wait():
    mixer = Mixer("a stream")
    assert [len(mixer.feed(np.full((size, 1), 0.5, np.float32))) for size in (1, 600)] == [1, 600]
