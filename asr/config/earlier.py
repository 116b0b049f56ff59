"""Keep a stored run's behaviour where a later release's default would change it."""

from typing import Any, TypeVar

from asr.config.schema import Config
from asr.config.section import Section

SectionT = TypeVar("SectionT", bound=Section)

# Each key's value for a run whose saved config is from before that key.
_CORPUS = {"duration_cuts": False}
_DATA = {**_CORPUS, "fill_batches": False, "vary_copies": False}
_OPTIM = {"tf32": False, "keyed_dropout": False}
_DECODE = {"lm_weight": 0.5, "spelling_weight": 0.0, "unknown_score": -10.0}
EARLIER_TEXT: dict[str, Any] = {"version": 1, "tags": "letters"}


def as_the_run_had(config: Config, saved: dict[str, Any]) -> Config:
    """Where `config` leaves one of these keys unset, take its value from a run's saved config."""
    data = saved.get("data", {})
    mixed = [*data.get("mix", []), *[data] * len(config.data.mix)]
    mix = [_inherit(corpus, before, _CORPUS) for corpus, before in zip(config.data.mix, mixed)]
    text = _inherit(config.data.text, data.get("text", {}), EARLIER_TEXT)
    sections = {
        "data": _inherit(config.data, data, _DATA).model_copy(update={"mix": mix, "text": text}),
        "optim": _inherit(config.optim, saved.get("optim", {}), _OPTIM),
        "decode": _inherit(config.decode, saved.get("decode", {}), _DECODE),
    }
    return config.model_copy(update=sections)


def _inherit(section: SectionT, saved: dict[str, Any], earlier: dict[str, Any]) -> SectionT:
    unset = earlier.keys() - section.model_fields_set
    return section.model_copy(update={key: saved.get(key, earlier[key]) for key in unset})
