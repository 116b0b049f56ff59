"""Forced alignment: the best path through a target's lattice."""

import numpy as np
from numpy import ndarray

from asr.criteria.lattice import NONE, Lattice

# The states searched in a frame. It follows the best path, so that hours of audio fit in memory.
BAND = 2048


def best_states(
    scores: ndarray, transitions: ndarray | None, lattice: Lattice, band: int = BAND
) -> list[int] | None:
    """The state of each frame of `scores` [frames, classes], or None if no path fits."""
    labels, sources, starts, ends, _ = (part[0] for part in lattice)
    if not len(labels):
        return None
    arcs, first = np.where(sources == NONE, -np.inf, 0.0), np.where(starts, 0.0, -np.inf)
    if transitions is not None:
        arcs += transitions[1 + labels, labels[sources]]
        first += transitions[0, labels]
    width = min(band, len(labels))
    choices = np.zeros((len(scores), width), np.uint8 if len(sources) < 256 else np.uint32)
    lows = np.zeros(len(scores), int)
    best, low = first + scores[0, labels], 0
    for frame in range(1, len(scores)):
        leader = low + int(best[low : low + width].argmax())
        before, low = low, min(max(leader - width // 2, low), len(labels) - width)
        inside = slice(low, low + width)
        arriving = best[sources[:, inside]] + arcs[:, inside]
        lows[frame], choices[frame] = low, arriving.argmax(0)
        best[before:low] = -np.inf
        best[inside] = arriving.max(0) + scores[frame, labels[inside]]

    best[~ends] = -np.inf
    if not np.isfinite(best.max()):
        return None
    states = [int(best.argmax())]
    for frame in range(len(scores) - 1, 0, -1):
        states.append(int(sources[choices[frame, states[-1] - lows[frame]], states[-1]]))
    return states[::-1]
