"""The runs of a sweep."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from asr.support.errors import InputError

_NAME_CHARACTERS = 120


@dataclass(frozen=True)
class Trial:
    settings: dict[str, str]  # What is compared, each value as an override writes it.
    seed: str | None = None
    fold: int | None = None
    num_folds: int | None = None

    @property
    def overrides(self) -> list[str]:
        values = {"seed": self.seed, "data.folds": self.num_folds, "data.fold": self.fold}
        return [f"{k}={v}" for k, v in (self.settings | values).items() if v is not None]

    @property
    def name(self) -> str:
        """Its folder's. It depends on the trial alone, so a grid can grow and keep its runs."""
        whole = ",".join(self.overrides) or "run"
        safe = re.sub(r"[^\w.=,+-]", "_", whole, flags=re.ASCII)[:_NAME_CHARACTERS]
        return safe if safe == whole else f"{safe}-{hashlib.sha256(whole.encode()).hexdigest()[:8]}"


def make_trials(grid: Sequence[str], seeds: Sequence[int], num_folds: int | None) -> list[Trial]:
    axes: dict[str, list[str]] = {}
    for axis in [*grid, f"seed={','.join(map(str, seeds))}"] if seeds else grid:
        key, _, text = axis.partition("=")
        if not key or not text:
            raise InputError(f"--grid {axis}: write it as key.path=value,value.")
        if key in axes:
            raise InputError(f"--grid gives {key} twice. Put all its values in one place.")
        axes[key] = list(dict.fromkeys(_values(text)))
    if not axes and not num_folds:
        raise InputError("There is nothing to sweep. Give --grid, --seeds or --folds.")
    all_seeds: Sequence[str | None] = axes.pop("seed") if "seed" in axes else [None]
    folds: Sequence[int | None] = range(num_folds) if num_folds else [None]
    return [
        Trial(dict(zip(axes, values)), seed, fold, num_folds)
        for values in itertools.product(*axes.values())
        for seed in all_seeds
        for fold in folds
    ]


def _values(text: str) -> list[str]:
    """Parted at the commas, but for those inside a JSON value such as [0.9,1.1]."""
    values, decoder = [], json.JSONDecoder()
    while text := text.strip():
        try:
            end = decoder.raw_decode(text)[1]
        except json.JSONDecodeError:
            end = 0
        rest_of_value, _, rest = text[end:].partition(",")
        values.append((text[:end] + rest_of_value).strip())
        text = rest
    return values
