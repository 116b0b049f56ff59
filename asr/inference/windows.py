"""Cut a recording of any length into windows like the utterances that a model was trained on.

It is cut at its pauses, and long silences are left out: features are normalised over a window, so
silence would shift them. Speech that goes on for longer than a window is cut where it is quietest,
and the windows then overlap. Only about two windows of audio are held at a time.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

# All in frames of 10 ms.
_PAUSE = 60
_MARGIN = 25  # Of quiet, kept around speech.
_DROPOUT = 10  # This much digital silence parts two recordings.
_CONTEXT = 100
_SMOOTHING = 15

_DIGITAL_SILENCE_DB = -100  # Below one step of 16-bit audio.
_QUIET_DB = 30  # Below the loudest speech nearby.
_RANGE_DB = 38  # The quietest speaker may be this far below the loudest sound in view.
_ABOVE_FLOOR_DB = 8
_STEADY_DB, _FAINT_DB = 5, -35  # Sound that varies less and is fainter is hiss or hum.


class Window(NamedTuple):
    samples: ndarray
    start: float  # Seconds from the start of the recording.
    keep: tuple[float, float]  # The times for which this window speaks, where windows overlap.


def cut_windows(blocks: Iterable[ndarray], rate: int, longest_seconds: float) -> Iterator[Window]:
    """A recording that is no longer than a window stays whole."""
    hop, longest = rate // 100, max(round(longest_seconds * 100), 4 * _CONTEXT)
    source, held = iter(blocks), np.empty(0, np.float32)
    passed, kept_from = 0, -np.inf  # The frames before `held`; the last cut, in seconds.
    voice = -np.inf  # The level of the last window.
    while True:
        while len(held) < 2 * longest * hop and (block := next(source, None)) is not None:
            held = np.concatenate([held, block])
        if not passed and len(held) <= longest_seconds * rate:
            yield Window(held, 0.0, (-np.inf, np.inf))
            return
        if len(held) < hop:
            return
        frames = held[: len(held) // hop * hop].reshape(-1, hop)[: 2 * longest]
        levels = 10 * np.log10(frames.var(1) + 1e-12)
        start, end = _first_stretch(levels, longest, voice)
        keep_to, advance = np.inf, end
        if end - start > longest:
            cut = start + _quietest(levels[start : start + longest - _CONTEXT], longest // 2)
            end, advance, keep_to = cut + _CONTEXT, cut - _CONTEXT, (passed + cut) * hop / rate
        if start < end:
            yield Window(
                held[start * hop : end * hop], (passed + start) * hop / rate, (kept_from, keep_to)
            )
            kept_from, voice = keep_to if keep_to < np.inf else kept_from, levels[start:end].max()
        held, passed = held[advance * hop :], passed + advance


def _first_stretch(levels: ndarray, longest: int, voice: float) -> tuple[int, int]:
    """The first speech with its margins, or an empty span at the end of what can be passed over."""
    is_dead = levels < _DIGITAL_SILENCE_DB
    if is_dead[0]:
        skipped = len(levels) if is_dead.all() else int(is_dead.argmin())
        return skipped, skipped
    dropouts = np.flatnonzero(
        np.convolve(is_dead, np.ones(_DROPOUT, int))[_DROPOUT - 1 :] == _DROPOUT
    )
    levels = levels[: dropouts[0]] if len(dropouts) else levels

    floor, top = np.percentile(levels, 5), levels.max()
    stands_out = top > floor + 2 * _ABOVE_FLOOR_DB
    is_hiss = top < min(floor + _STEADY_DB, _FAINT_DB)
    if is_hiss or (not stands_out and top < voice - 2 * _ABOVE_FLOOR_DB):
        skipped = max(len(levels) - _MARGIN, 1) if len(levels) == 2 * longest else len(levels)
        return skipped, skipped
    # Speech in loud noise hardly stands out, and the model has to judge.
    above = floor + _ABOVE_FLOOR_DB if stands_out else -np.inf
    padded = np.pad(levels, _CONTEXT, mode="edge")
    peaks = np.lib.stride_tricks.sliding_window_view(padded, 2 * _CONTEXT + 1).max(1)
    is_near_speech = peaks > max(top - _RANGE_DB, above + _ABOVE_FLOOR_DB)
    speech = np.flatnonzero(is_near_speech & (levels > peaks - _QUIET_DB) & (levels > above))
    start = max(int(speech[0]) - _MARGIN, 0)
    if start > longest // 2:  # Look again, with what follows in view.
        return start, start
    pauses = np.flatnonzero(np.diff(speech) > _PAUSE)
    return start, min(int(speech[pauses[0] if len(pauses) else -1]) + 1 + _MARGIN, len(levels))


def _quietest(levels: ndarray, earliest: int) -> int:
    smooth = np.convolve(levels, np.ones(_SMOOTHING), "valid")
    return earliest + int(smooth[earliest:].argmin()) + _SMOOTHING // 2
