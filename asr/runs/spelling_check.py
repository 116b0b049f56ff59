"""Whether a restore would give a run's words other targets, and how to get the old ones back."""

import json
from pathlib import Path

from asr.config import Config
from asr.config.load import differences
from asr.data.dataset import Data
from asr.runs import training_text
from asr.support.errors import InputError
from asr.text import Preprocessor, normalise

_KEYS = ("data.tokens", "data.lexicon", "data.prepend_wordsep", "data.append_wordsep", "data.text.")


def stored_preprocessor(run: Path) -> Preprocessor | None:
    """None if it is missing or damaged, since a checkpoint and the user's config are enough."""
    try:
        return Preprocessor.load(run)
    except InputError:
        return None


def first_change(run: Path, old: Preprocessor, data: Data) -> str | None:
    new = data.preprocessor
    try:
        words = training_text.load(run).counts or training_text.survey(data).counts
    except InputError:
        words = training_text.survey(data).counts
    for word in words:
        before, after = (
            spelling.spell(normalise(word, spelling.text_config)) for spelling in (old, new)
        )
        if before != after:
            return f"{word!r} was `{' '.join(before)}`, and would be `{' '.join(after)}`"
    return None


def advice(run: Path, saved: Config, config: Config, old: Preprocessor | None) -> str:
    changes = differences(saved.model_dump(), config.model_dump())
    wanted = {key: before for key, (before, _) in changes.items() if key.startswith(_KEYS)}
    # The plain list of tokens says neither how pieces are chosen nor which tokens share an index.
    if old and old.pieces:
        wanted["data.tokens"] = str(run / "tokens.model")
    elif old and saved.data.tokens and set(old.aliases.values()) - {old.wordsep}:
        wanted["data.tokens"] = saved.data.tokens
    else:
        wanted["data.tokens"] = str(run / "tokens.txt")
    if old and old.lexicon:
        wanted["data.lexicon"] = str(run / "lexicon.txt")
    steps = [
        f"{key} to {value if isinstance(value, str) else json.dumps(value)}"
        for key, value in wanted.items()
    ]
    return (
        f"Set {' and '.join(steps)}, and undo any edit to those files. To change the tokens, start "
        f"a new run with --init_from {run}."
    )
