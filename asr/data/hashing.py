"""Hashes that stay the same in every process and release."""

import hashlib
import json

import numpy as np
from numpy import ndarray


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def scramble(keys: ndarray) -> ndarray:
    """Spread whole numbers evenly over 64 bits, as SplitMix64 does."""
    bits = keys.astype(np.uint64)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits
