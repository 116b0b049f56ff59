"""Cut a recording of any length into windows like the utterances that a model was trained on.

Features are normalised over a window, so pauses would shift them and loud speech would make quiet
speech faint. It is therefore cut at its pauses, and between loud speech and quiet. Only steady
sound is left out. Speech that goes on for longer than a window is cut at a shorter pause, or else
where it is quietest, and the windows then overlap. About two windows of audio are held at a time.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.inference.cutting import sound
from asr.inference.cutting.sound import PAUSE

# Lengths are in frames of 10 ms.
MARGIN = 25  # Of a pause, kept around speech.
_LOUDER_DB = 6  # A margin takes in nothing this much louder than the speech's own edge.
_FLAT, _SAME_DB, _BACKGROUND_DB = 5, 2, 10  # A background: so long, so even, so far below speech.
_DROPOUT = 10  # This much digital silence parts two recordings.
_CONTEXT = 100
_SMOOTHING = 15
# Speech is quiet if nothing near it is within the first of these of the loudest, nor its vowels
# within the second.
_LOUD_DB, _QUIET_DB = 16, 20
_TAIL = 15  # Loud speech takes this long to die away.
_FEWEST_VOICED, _VOWEL_DB, _ABOVE_FLOOR_DB = 12, 15, 6

_ALL_TIME = (-np.inf, np.inf)


class Window(NamedTuple):
    samples: ndarray
    start: float  # Seconds from the start of the recording.
    keep: tuple[float, float]  # The times for which this window speaks, where windows overlap.


def cut_windows(blocks: Iterable[ndarray], rate: int, longest_seconds: float) -> Iterator[Window]:
    """A recording that is no longer than a window keeps its pauses."""
    hop, longest = rate // 100, max(round(longest_seconds * 100), 4 * _CONTEXT)
    source, held = iter(blocks), np.empty(0, np.float32)
    bands = sound.band_powers(held.reshape(0, hop))
    passed, kept_from = 0, -np.inf  # The frames before `held`; the last cut, in seconds.
    while True:
        while len(held) < 2 * longest * hop and (block := next(source, None)) is not None:
            held = np.concatenate([held, block])
        frames = held[len(bands) * hop : len(held) // hop * hop].reshape(-1, hop)
        bands = np.concatenate([bands, sound.band_powers(frames[: 2 * longest - len(bands)])])
        if not passed and len(held) <= longest_seconds * rate:
            yield from _short(held, bands, rate)
            return
        if not len(bands):
            return
        levels = sound.levels_of(bands)
        start, end = _first_stretch(bands, levels, longest)
        if start > longest // 2:  # Look again, with what follows in view.
            end = start
        in_view = slice(start, min(end, start + longest + _CONTEXT))
        if step := _level_step(held[start * hop :], levels[in_view], rate):
            end = start + step
        keep_to, advance = np.inf, end
        if end - start > longest:
            cut = start + _quietest(levels[start : start + longest - _CONTEXT], longest // 2)
            end, advance, keep_to = cut + _CONTEXT, cut - _CONTEXT, (passed + cut) * hop / rate
        if start < end:
            samples = sound.without_clicks(held[start * hop : end * hop], rate)
            yield Window(samples, (passed + start) * hop / rate, (kept_from, keep_to))
            kept_from = keep_to if keep_to < np.inf else kept_from
        held, bands, passed = held[advance * hop :], bands[advance:], passed + advance


def _short(samples: ndarray, bands: ndarray, rate: int) -> Iterator[Window]:
    if not (len(bands) and sound.changing(bands)[1].any()):
        return
    hop, levels, start = rate // 100, sound.levels_of(bands), 0
    while step := _level_step(samples[start * hop :], levels[start:], rate):
        part = samples[start * hop : (start + step) * hop]
        yield Window(sound.without_clicks(part, rate), start * hop / rate, _ALL_TIME)
        start += step
    yield Window(sound.without_clicks(samples[start * hop :], rate), start * hop / rate, _ALL_TIME)


def _first_stretch(bands: ndarray, levels: ndarray, longest: int) -> tuple[int, int]:
    """The first speech with its margins, or an empty span at the end of what can be passed over."""
    is_changing, is_speech = sound.changing(bands)
    is_dead = levels <= sound.SILENCE_DB
    is_break = np.zeros(len(levels), bool)
    for mask, shortest in (~is_changing, PAUSE), (is_dead, _DROPOUT):
        for start, end in sound.runs_of(mask):
            is_break[start:end] |= end - start >= shortest
    for start, end in sound.runs_of(~is_break):
        if is_speech[start:end].any():
            if end - start > longest:  # A shorter pause will do, if it leaves some context.
                pauses = sound.short_pauses(bands[start : start + longest])
                end = next((start + at for at in pauses if at > longest // 8), end)
            before = _margin(levels[:start][::-1], levels[start:end])
            return start - before, end + _margin(levels[end:], levels[start:end][::-1])
    skipped = len(levels) - (PAUSE if len(levels) == 2 * longest else 0)
    return skipped, skipped


def _margin(outside: ndarray, inside: ndarray) -> int:
    """The frames to add at one end of a stretch. Both levels run away from that end.

    The background that the stretch has already counts towards it. Speech that was spliced in brings
    a background of its own, which shows as a step to another flat level. The pause beyond that step
    would shift the features, so the margin ends there.
    """
    near, floor = outside[:MARGIN], np.percentile(inside, 5)
    is_foreign = (near > inside[:_FLAT].min() + _LOUDER_DB) | (near <= sound.SILENCE_DB)
    is_sound = inside[:MARGIN] > min(floor, inside.max() - 2 * _BACKGROUND_DB) + _LOUDER_DB
    margin = min(_frames_before(is_foreign), MARGIN - _frames_before(is_sound))
    if len(outside) < 2 * MARGIN:
        return margin
    inwards = np.concatenate([near[::-1], inside[: MARGIN + _FLAT]])
    differs = abs(inwards - np.median(outside[MARGIN : 2 * MARGIN])) > _SAME_DB
    step = next((start + 1 for start, end in sound.runs_of(differs) if end - start > _FLAT), None)
    if step and step <= MARGIN + _FLAT:
        flat = inwards[step:][:_FLAT]
        # A weak consonant is flat too, but is not the floor of its stretch.
        is_floor = flat.mean() < min(floor + _SAME_DB, inside.max() - _BACKGROUND_DB)
        if is_floor and np.ptp(flat) < _SAME_DB:
            return min(margin, MARGIN - step)
    return margin


def _frames_before(mask: ndarray) -> int:
    return int(np.append(mask, True).argmax())


def _level_step(samples: ndarray, levels: ndarray, rate: int) -> int | None:
    """Where to part the first quiet speech from the loud speech beside it."""
    if not len(levels):
        return None
    hop, top = rate // 100, levels.max()
    for start, end in sound.runs_of(levels < top - _LOUD_DB):
        first, last = start + _TAIL * (start > 0), end - _TAIL * (end < len(levels))
        if last - first < 2 * _FEWEST_VOICED:
            continue
        voiced = first + np.flatnonzero(sound.is_voiced(samples[first * hop : last * hop], rate))
        if not len(voiced) or (loudest := levels[voiced].max()) > top - _QUIET_DB:
            continue
        floor = np.percentile(levels[first:last], 10)  # A hum has a pitch too.
        vowels = voiced[levels[voiced] > max(loudest - _VOWEL_DB, floor + _ABOVE_FLOOR_DB)]
        if len(vowels) >= _FEWEST_VOICED:
            gap = slice(start, vowels[0]) if start else slice(vowels[-1], end)
            return int(gap.start) + _quietest(levels[gap], 0)
    return None


def _quietest(levels: ndarray, earliest: int) -> int:
    smooth = np.convolve(levels, np.ones(_SMOOTHING), "valid")
    return earliest + int(smooth[earliest:].argmin()) + _SMOOTHING // 2
