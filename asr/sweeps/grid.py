"""Expand a grid of settings, seeds and folds into a sweep's trials."""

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
        """The trial's folder name, which ignores other trials so that a grid can grow."""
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
    settings = [dict(zip(axes, values)) for values in itertools.product(*axes.values())]
    return [Trial(*point, num_folds) for point in itertools.product(settings, all_seeds, folds)]


def _values(text: str) -> list[str]:
    """Split the text at commas, except those inside a JSON value such as [0.9,1.1]."""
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
