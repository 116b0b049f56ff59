"""Find runs of equal values in an array."""

import numpy as np
from numpy import ndarray


def runs_of(mask: ndarray) -> list[list[int]]:
    """Return the start and end of each run of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def run_starts(values: ndarray) -> ndarray:
    """Return the index at which each run of equal values starts."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return np.flatnonzero(is_start)
