"""What can be told of a sound without a model. Nothing here depends on how loud it is."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

# Lengths are in frames of 10 ms.
_BAND_EDGES = [1, 6, 12, 22, 40]  # In steps of 100 Hz.
_CLICK = 2  # A sound that is no longer is not speech.
PAUSE = 70  # Longer than a vowel.
_SHORT_PAUSE, _DIP_DB = 28, 20
_SMOOTHING = 12
_STEADY_DB = 6.5  # If each band stays within this range for a pause, it is hiss, hum or silence.
_CHANGE_DB = 9  # Speech, even in loud noise, somewhere changes by this much in that time.
_SHORTEST = 6  # A step from one steady sound to another leaves less than this between them.
_CLICK_DB, _CLICK_REACH = 12, 100  # A click is so far above all that lasts, this near to it.
_PITCH_HZ, _PITCH_SECONDS, _PERIODIC = (60, 400), 0.04, 0.6

SILENCE_DB = -115  # Below any rounding noise of 16-bit audio.


def band_powers(frames: ndarray) -> ndarray:
    """[frames, samples] to [frames, bands]."""
    size = frames.shape[1]
    centred = frames - frames.mean(1, keepdims=True)
    power = abs(np.fft.rfft(centred * np.sin(np.pi * (np.arange(size) + 0.5) / size)) / size) ** 2
    return 4 * np.add.reduceat(power, [edge for edge in _BAND_EDGES if edge < size // 2], 1)


def levels_of(bands: ndarray) -> ndarray:
    """Each frame's, in dB, as if there were no clicks."""
    return _decibels(_around(bands.sum(1), _CLICK, np.median))


def changing(bands: ndarray) -> tuple[ndarray, ndarray]:
    """Which frames are part of nothing steady, and which of those change as speech does."""
    is_sound = levels_of(bands) > SILENCE_DB
    if len(bands) < PAUSE:
        return is_sound, is_sound
    ranges = _ranges(bands, PAUSE)
    is_changing = is_sound & ~_covered(ranges < _STEADY_DB, PAUSE)
    for start, end in runs_of(is_changing):
        is_changing[start:end] = end - start >= _SHORTEST
    return is_changing, is_changing & _covered(ranges > _CHANGE_DB, PAUSE)


def short_pauses(bands: ndarray) -> list[int]:
    """Where each starts. It is steady and, unlike a held vowel, far below what is on both sides."""
    levels = levels_of(bands)
    peaks = _sliding(np.pad(levels, PAUSE, "edge"), PAUSE + 1).max(1)
    is_dip = levels + _DIP_DB < np.minimum(peaks[:-PAUSE], peaks[PAUSE:])
    is_steady = _covered(_ranges(bands, _SHORT_PAUSE) < _STEADY_DB, _SHORT_PAUSE)
    return [start for start, end in runs_of(is_dip & is_steady) if end - start >= _SHORT_PAUSE]


def is_voiced(samples: ndarray, rate: int) -> ndarray:
    """Which frames have a pitch, as a vowel does and a breath does not."""
    hop, size = rate // 100, round(_PITCH_SECONDS * rate)
    padded = np.pad(samples, ((size - hop) // 2, size))
    frames = _sliding(padded, size)[::hop][: len(samples) // hop] * np.hanning(size)
    power = abs(np.fft.rfft(frames, 2 * size)) ** 2
    hz = np.fft.rfftfreq(2 * size, 1 / rate)
    correlations = np.fft.irfft(power * ((hz > 150) & (hz < 3000)))  # A rumble is smooth too.
    lags = slice(rate // _PITCH_HZ[1], rate // _PITCH_HZ[0])
    return correlations[:, lags].max(1) > _PERIODIC * correlations[:, 0]


def without_clicks(samples: ndarray, rate: int) -> ndarray:
    """Turn each down to the speech around it, which normalising would otherwise make faint."""
    hop = rate // 100
    if len(samples) < _SMOOTHING * hop:
        return samples
    frames = np.pad(samples, (0, -len(samples) % hop), "edge").reshape(-1, hop)
    power = frames.var(1)
    lasting = _around(_around(power, _CLICK, np.median), _CLICK_REACH, np.max)
    if not (is_click := power > lasting * 10 ** (_CLICK_DB / 10)).any():
        return samples
    # A click may just reach into the next frame.
    is_near = _around(is_click, 1, np.max) & (power > lasting / 10)
    frames[is_near] *= np.sqrt(lasting[is_near] / 10 / power[is_near])[:, None]
    return frames.ravel()[: len(samples)]


def runs_of(mask: ndarray) -> list[list[int]]:
    """The start and end of each run of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _ranges(bands: ndarray, size: int) -> ndarray:
    """Of each run of `size` frames, the most that a band changes in it, in dB."""
    smooth = _sliding(_around(bands, _CLICK, np.median), _SMOOTHING).mean(-1)
    smooth += 1e-6 * smooth.max(1, keepdims=True)  # An empty band holds only rounding errors.
    return np.ptp(_sliding(_decibels(smooth), size - _SMOOTHING + 1), axis=-1).max(1)


def _covered(runs: ndarray, size: int) -> ndarray:
    """The frames that lie in any of the chosen runs."""
    return np.convolve(runs, np.ones(size)) > 0


def _around(values: ndarray, reach: int, summary: Callable[..., ndarray]) -> ndarray:
    padded = np.pad(values, [(reach, reach)] + [(0, 0)] * (values.ndim - 1), "reflect")
    return summary(_sliding(padded, 2 * reach + 1), axis=-1)


def _sliding(values: ndarray, size: int) -> ndarray:
    return np.lib.stride_tricks.sliding_window_view(values, size, axis=0)


def _decibels(power: ndarray) -> ndarray:
    return 10 * np.log10(power + 1e-14)
