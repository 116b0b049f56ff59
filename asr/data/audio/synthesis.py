"""Synthesise spoken digits from formants, so that the demo needs no download.

Each phone has target formants. They are smoothed into tracks, and each short frame of a pulse train
and of noise is shaped by the resonances of its moment.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

SAMPLE_RATE = 16_000
_HOP, _WINDOW = 80, 320


class Phone(NamedTuple):
    milliseconds: float
    formants: tuple[float, float, float]
    voicing: float = 1.0
    friction: float = 0.0
    friction_hz: float = 4000.0


_PHONES = {
    "i": Phone(130, (280, 2250, 2950)),
    "I": Phone(100, (400, 1950, 2550)),
    "e": Phone(120, (480, 1900, 2550)),
    "E": Phone(100, (560, 1750, 2480)),
    "a": Phone(140, (740, 1200, 2500)),
    "^": Phone(110, (630, 1200, 2400)),
    "@": Phone(60, (500, 1450, 2450), 0.7),
    "O": Phone(140, (540, 850, 2400)),
    "o": Phone(120, (470, 950, 2350)),
    "u": Phone(130, (310, 950, 2250)),
    "w": Phone(80, (300, 620, 2200), 0.6),
    "r": Phone(80, (380, 1150, 1500), 0.7),
    "n": Phone(85, (250, 1500, 2600), 0.35),
    "v": Phone(60, (240, 1100, 2200), 0.25, 0.04, 5000),
    "z": Phone(90, (260, 1500, 2600), 0.25, 0.2, 5600),
    "s": Phone(115, (320, 1500, 2600), 0, 0.3, 5800),
    "f": Phone(100, (340, 1100, 2200), 0, 0.05, 4500),
    "T": Phone(95, (320, 1400, 2600), 0, 0.04, 6500),
    "t": Phone(45, (380, 1700, 2700), 0, 0.3, 4200),
    "k": Phone(35, (320, 2000, 2700), 0, 0.25, 2400),
    "_": Phone(50, (300, 1600, 2600), 0),
}
DIGITS = {
    "zero": "zIrou",
    "one": "w^n",
    "two": "_tuu",
    "three": "Tri",
    "four": "fOr",
    "five": "faIv",
    "six": "sI_ks",
    "seven": "sEv@n",
    "eight": "ei_t",
    "nine": "naIn",
}


class Voice(NamedTuple):
    pitch_hz: float
    formant_scale: ndarray  # A shorter vocal tract raises the formants, each a little differently.
    pace: float
    breathiness: float
    tilt: float
    noise: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Voice":
        size = rng.random()
        scale = (0.9 + 0.3 * size) * rng.uniform(0.95, 1.05, 3)
        pitch = (90 + 130 * size) * rng.uniform(0.85, 1.2)
        traits = rng.uniform([0.8, 0.02, 0.4, 0.002], [1.3, 0.2, 1.0, 0.02])
        return cls(pitch, scale, *traits)


def speak(words: list[str], voice: Voice, rng: np.random.Generator) -> ndarray:
    formant_1, formant_2, formant_3, voicing, friction, centre = _tracks(words, voice, rng)
    frames = len(voicing)
    time = np.linspace(0, 1, frames * _HOP + _WINDOW)
    intonation = 1.1 - 0.2 * time + 0.06 * np.sin(rng.uniform(4, 14) * time + rng.uniform(0, 6))
    pulses = np.diff(np.floor(np.cumsum(voice.pitch_hz * intonation / SAMPLE_RATE)), prepend=0)
    pulses = (pulses - pulses.mean()) / pulses.std()
    noise = rng.standard_normal(len(time))

    hz = np.fft.rfftfreq(_WINDOW, 1 / SAMPLE_RATE)
    tract = (1 + hz / 300) ** -voice.tilt * sum(
        gain / np.hypot(1, (hz - scale * track[:, None]) / width)
        for track, scale, gain, width in zip(
            (formant_1, formant_2, formant_3), voice.formant_scale, (8, 8, 6), (50, 70, 100)
        )
    )
    hiss = 2 / (1 + ((hz - voice.formant_scale[2] * centre[:, None]) / 1100) ** 2)

    def spectra(signal: ndarray) -> ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(signal, _WINDOW)[::_HOP][:frames]
        return np.fft.rfft(windows * np.hanning(_WINDOW))

    shaped = voicing[:, None] * tract * spectra(pulses + voice.breathiness * noise)
    shaped += friction[:, None] * hiss * spectra(noise)
    samples = np.zeros(len(time))
    for frame, piece in enumerate(np.fft.irfft(shaped) * np.hanning(_WINDOW)):
        samples[frame * _HOP :][:_WINDOW] += piece
    samples = samples / abs(samples).max() + voice.noise * rng.standard_normal(len(time))
    return rng.uniform(0.2, 0.8) * samples


def _tracks(words: list[str], voice: Voice, rng: np.random.Generator) -> ndarray:
    """Return [6, frames]: the three formants, voicing, friction and the friction's frequency."""
    pause = _PHONES["_"]
    phones = [pause._replace(milliseconds=rng.uniform(80, 200))]
    for word in words:
        phones += [_PHONES[symbol] for symbol in DIGITS[word]]
        phones.append(pause._replace(milliseconds=rng.uniform(40, 180)))
    targets = np.array([[*p.formants, p.voicing, p.friction, p.friction_hz] for p in phones])
    targets[:, :3] *= rng.uniform(0.96, 1.04, (len(phones), 3))
    lengths = [phone.milliseconds * voice.pace * rng.uniform(0.85, 1.15) for phone in phones]
    num_frames = np.ceil(np.array(lengths) * SAMPLE_RATE / 1000 / _HOP).astype(int)
    steps = np.repeat(targets, num_frames, 0)

    def smooth(track: ndarray, width: int) -> ndarray:
        window = np.hanning(width)
        return np.convolve(np.pad(track, width // 2, "edge"), window / window.sum(), "valid")

    # The tongue glides, while loudness changes quickly.
    return np.array([smooth(track, width) for track, width in zip(steps.T, (15, 15, 15, 7, 5, 5))])
