"""Find where a text and a model's transcript of a long recording agree, in time linear in both.

As in read mappers for DNA, short strings that both have are seeds, and the best chain of seeds that
rises in both is kept. A chain may jump, over speech that the text lacks or text that is not spoken.
"""

import numpy as np
from numpy import ndarray

from asr.support.native.jit import serial

_SEED_SIZES = range(4, 25)
_OCCURRENCES = 8  # A seed keeps this many matches in the text, those nearest to an even pace.
_LOOK_BACK = 64  # Seeds.
# A seed gains 1 for each letter that it adds to its chain.
_DRIFT_COST, _JUMP_COST = 0.25, 16.0
# An anchor lies inside a stretch of seeds that follow this closely, with this much on each side.
_MOST_APART, _MOST_DRIFT, _SUPPORT = 120, 20, 12


def find_anchors(decoded: str, text: str) -> ndarray:
    """Return [anchors, 2]: rising positions in `decoded` and `text` that are surely one letter."""
    codes = [np.frombuffer(letters.encode("utf-32-le"), "<u4") for letters in (decoded, text)]
    size = _seed_size(codes[1])
    seeds = _seeds(_hashes(codes[0], size), _hashes(codes[1], size))
    if not len(seeds):
        return seeds
    scores, before = np.zeros(len(seeds)), np.zeros(len(seeds), np.int64)
    _chain(seeds, size, scores, before, np.full(len(text) + 1, -1))
    chain = [int(scores.argmax())]
    while before[chain[-1]] >= 0:
        chain.append(int(before[chain[-1]]))
    return _well_supported(seeds[chain[::-1]], size)


def _hashes(codes: ndarray, size: int) -> ndarray:
    """Hash the `size` letters that start at each position."""
    count = max(len(codes) - size + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(size):
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + codes[offset : offset + count]
    return hashes


def _seed_size(codes: ndarray) -> int:
    """Return the shortest size at which most substrings tell the text's positions apart."""
    most = len(np.unique(_hashes(codes, _SEED_SIZES[-1])))
    return next(size for size in _SEED_SIZES if 2 * len(np.unique(_hashes(codes, size))) >= most)


def _seeds(decoded: ndarray, text: ndarray) -> ndarray:
    """Return [seeds, 2]: pairs of positions with equal hashes, sorted by the one in `decoded`."""
    _, kinds = np.unique(np.concatenate([decoded, text]), return_inverse=True)
    keys, span = kinds[: len(decoded)] * (len(text) + 1), len(text) + 1
    table = np.sort(kinds[len(decoded) :] * span + np.arange(len(text)))
    low, high = table.searchsorted(keys), table.searchsorted(keys + span)
    expected = table.searchsorted(keys + np.arange(len(keys)) * len(text) // max(len(keys), 1))
    counts = (high - low).clip(max=_OCCURRENCES)
    firsts = (expected - _OCCURRENCES // 2).clip(low, high - counts)
    positions = np.repeat(np.arange(len(decoded)), counts)
    within = np.arange(len(positions)) - np.repeat(counts.cumsum() - counts, counts)
    return np.column_stack([positions, table[(firsts + counts)[positions] - 1 - within] % span])


@serial
def _chain(seeds: ndarray, size: int, scores: ndarray, before: ndarray, leaders: ndarray) -> None:
    """Find each seed's best chain. `leaders` is a Fenwick tree of the best seed by text position.

    Seeds at one decoded position come in falling text order, so that none follows another.
    """
    for seed in range(len(seeds)):
        scores[seed], before[seed] = size, -1
        node = max(seeds[seed, 1] - size + 1, 0)
        while node > 0:
            other = leaders[node]
            if other >= 0 and scores[other] + size - _JUMP_COST > scores[seed]:
                scores[seed], before[seed] = scores[other] + size - _JUMP_COST, other
            node -= node & -node
        for other in range(max(seed - _LOOK_BACK, 0), seed):
            decoded, text = seeds[seed, 0] - seeds[other, 0], seeds[seed, 1] - seeds[other, 1]
            score = scores[other] + min(size, decoded, text) - _DRIFT_COST * abs(decoded - text)
            if decoded > 0 and text > 0 and score >= scores[seed]:  # The nearest wins a tie.
                scores[seed], before[seed] = score, other
        node = seeds[seed, 1] + 1
        while node < len(leaders):
            if leaders[node] < 0 or scores[seed] > scores[leaders[node]]:
                leaders[node] = seed
            node += node & -node


def _well_supported(chain: ndarray, size: int) -> ndarray:
    """Drop the seeds beside a jump, where a chain picks up some that agree by chance."""
    steps = np.diff(chain, axis=0)
    is_break = (steps.max(1) > _MOST_APART) | (abs(steps[:, 0] - steps[:, 1]) > _MOST_DRIFT)
    kept = []
    for stretch in np.split(chain, is_break.nonzero()[0] + 1):
        covered = np.r_[0, np.diff(stretch, axis=0).min(1).clip(max=size).cumsum()]
        kept.append(stretch[(covered >= _SUPPORT) & (covered[-1] + size - covered >= _SUPPORT)])
    return np.concatenate(kept)
