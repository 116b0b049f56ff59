"""Load a config, with the keys of its model and criterion checked and their defaults filled in."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asr.config import Config
from asr.config.earlier import as_the_run_had
from asr.config.load import read_config, validate_config
from asr.criteria.registry import criterion_entry
from asr.models.registry import model_entry
from asr.support.errors import InputError


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    raw, source = read_config(path)
    return parse_config(raw, overrides, source)


def parse_config(raw: Any, overrides: Sequence[str] = (), source: str = "The config") -> Config:
    config = validate_config(raw, overrides, source)
    model, criterion = model_entry(config, source), criterion_entry(config, source)
    return config.model_copy(update={"model": model.settings(), "criterion": criterion.settings()})


def resolve(config: Config, saved: dict[str, Any] | None = None) -> Config:
    """Fill in what the config leaves to its run. `saved` is the config of one that has started."""
    if saved:
        config = as_the_run_had(config, saved)
    model = model_entry(config).resolved(config.data, saved.get("model", {}) if saved else {})
    if model.published_tokens() and not criterion_entry(config).takes_published_head:
        raise InputError(
            "A published head was trained with CTC. Remove criterion_type, or model.head."
        )
    return config.model_copy(update={"model": model.settings()})
