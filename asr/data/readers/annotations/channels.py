"""Find out whether each speaker of a recording has a channel of their own, as in a call."""

import collections
from collections.abc import Iterable

import numpy as np
from numpy import ndarray

from asr.data import audio
from asr.data.readers.annotations.tier import Annotation
from asr.data.utterance import Audio
from asr.support.runs import runs_of

_STEPS_A_SECOND = 20
_EXCERPTS, _LONGEST_STEPS = 8, 60  # That are listened to, of each speaker.
_LEAST_RATIO = 10  # Of a speaker's power in their own channel to that in any other.


def channels_of_speakers(recording: str, annotations: Iterable[Annotation]) -> dict[str, int]:
    """Each speaker's channel. It is empty unless all have one, and not all the same one."""
    spans = collections.defaultdict(list)
    for start, end, _, speaker, _ in annotations:
        if speaker:
            spans[speaker].append(
                slice(*(round(max(t, 0) * _STEPS_A_SECOND) for t in (start, end)))
            )
    try:
        if len(spans) < 2 or (whole := audio.probe(Audio(recording))).channels < 2:
            return {}
        speaking = np.zeros((len(spans), int(whole.seconds * _STEPS_A_SECOND)), bool)
        for row, own in zip(speaking, spans.values()):
            for span in own:
                row[span] = True
        alone = speaking & (speaking.sum(0) == 1)
        # One who never speaks alone is judged by all of their speech.
        chosen = np.where(alone.any(1, keepdims=True), alone, speaking)
        powers = np.array([_powers(recording, whole.channels, steps) for steps in chosen])
    except audio.AudioError:  # Indexing reports it.
        return {}
    # Each channel has a gain of its own, so it is measured against its loudest speaker.
    shares = powers / powers.max(0).clip(min=1e-12)
    second, first = np.sort(shares)[:, -2:].T
    channels = shares.argmax(1).tolist()
    is_clear = (first > _LEAST_RATIO * second).all() and len(set(channels)) > 1
    return dict(zip(spans, channels)) if is_clear else {}


def _powers(recording: str, num_channels: int, steps: ndarray) -> ndarray:
    """Each channel's mean power in the longest stretches of these steps."""
    stretches = sorted(runs_of(steps), key=lambda run: run[0] - run[1])[:_EXCERPTS]
    energies, count = np.zeros(num_channels), 0
    for first, stop in stretches:
        start, seconds = (
            first / _STEPS_A_SECOND,
            min(stop - first, _LONGEST_STEPS) / _STEPS_A_SECOND,
        )
        for channel in range(num_channels):
            samples, _ = audio.decode(Audio(recording, start, seconds, channel))
            energies[channel] += samples.var() * len(samples)
        count += len(samples)
    return energies / max(count, 1)
