"""Dropout whose mask is a hash of an utterance's seed and of each element's place in it.

Nothing is stored for the backward pass, which computes the mask again. Nor does a mask depend on
the padding or on the rest of the batch.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    rate: float = 0.0
    seeds: Tensor | None = None  # [batch], on the device.
    batch_seed: int | None = None  # In their place, one sequence that runs through the whole batch.

    def seeds_for(self, hidden: Tensor) -> Tensor | None:
        if self.batch_seed is None:
            return self.seeds
        row_step = hidden[0].numel() * WEYL_STEP
        return torch.tensor(
            [_unhash(self.batch_seed + row * row_step) for row in range(len(hidden))]
        )


NO_MASK = Mask()


@dataclass
class _Keys:
    keys: Tensor
    drawn: int = 0


_keyed: list[_Keys | None] = []


@contextlib.contextmanager
def keyed_dropout(keys: Tensor | None) -> Iterator[None]:
    """In this block, an utterance's masks follow from its key [batch], and not from a generator.

    With None, the masks are those of a run without `optim.keyed_dropout`.
    """
    _keyed.append(None if keys is None else _Keys(keys))
    try:
        yield
    finally:
        _keyed.pop()


def drops_by_batch() -> bool:
    return bool(_keyed) and _keyed[-1] is None


def draw_masks(count: int, rate: float, hidden: Tensor) -> list[Mask]:
    """Independent masks for the utterances of `hidden`, which is [batch, ...]."""
    if not rate:
        return [NO_MASK] * count
    if drops_by_batch():
        return [Mask(rate, batch_seed=int(torch.randint(2**32, (1,)))) for _ in range(count)]
    batch, device = hidden.shape[0], hidden.device
    # A model of the user's may run one of ours on other rows than the batch's.
    if _keyed and (source := _keyed[-1]) and len(source.keys) == batch:
        seeds = (
            source.keys + torch.arange(source.drawn, source.drawn + count, device=device)[:, None]
        )
        source.drawn += count
    else:
        seeds = torch.randint(2**32, (count, batch), device=device)
    return [Mask(rate, row) for row in seeds.unbind()]


# An element is dropped if the top 24 bits of MurmurHash3's finaliser, over a Weyl sequence that
# starts at the hashed seed, are below the threshold.
WEYL_STEP, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35


def threshold_and_gain(rate: float) -> tuple[int, float]:
    return round(rate * 2**24), 1 / (1 - rate) if rate < 1 else 0.0


def _unhash(bits: int) -> int:
    """The seed whose sequence starts at these bits: the finaliser's steps, undone."""
    bits %= 2**32
    bits = (bits ^ (bits >> 16)) * pow(SECOND_FACTOR, -1, 2**32) % 2**32
    bits = (bits ^ (bits >> 13) ^ (bits >> 26)) * pow(FIRST_FACTOR, -1, 2**32) % 2**32
    return bits ^ (bits >> 16)
