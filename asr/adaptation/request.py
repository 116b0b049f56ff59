"""Check what a user asks of `asr.adapt`, and whether its folder can take or continue that."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from asr.adaptation.journal import Journal
from asr.config import TextConfig
from asr.config.load import Overrides, as_overrides
from asr.runs.folder import RunFolder
from asr.support.errors import InputError, shortlist
from asr.support.log import log

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    """What the user has asked for. An adaptation continues only under the same request."""

    data: str
    language: str | None
    minutes: float
    models: list[str]
    keep: str | None
    overrides: list[str]

    @classmethod
    def of(
        cls,
        data: PathLike,
        language: str | None,
        minutes: float,
        names: Sequence[PathLike],
        keep: PathLike | None,
        overrides: Overrides,
    ) -> Self:
        if not (isinstance(minutes, int | float) and 0 < minutes < 1e6):
            raise InputError(f"--minutes is {minutes!r}. Give a positive number, such as 40.")
        for corpus in filter(lambda path: path is not None, (data, keep)):
            if not (corpus and Path(corpus).exists()):
                raise InputError(f"The corpus {corpus} does not exist. Check the path.")
        try:
            TextConfig(language=language)
        except ValueError:
            raise InputError(
                f"--language is {language}. Give a code such as cs or de-AT."
            ) from None
        names = [names] if isinstance(names, str | os.PathLike) else names
        if runs := [name for name in names if RunFolder(Path(name)).holds_a_run()]:
            raise InputError(
                f"--models: {runs[0]} is a run folder. Give the folder that asr.export --format "
                "transformers makes of it, or train on from it with asr.train --init_from."
            )
        named = [str(Path(name).resolve() if Path(name).is_dir() else name) for name in names]
        data, kept = str(Path(data).resolve()), str(Path(keep).resolve()) if keep else None
        return cls(
            data, language, minutes, list(dict.fromkeys(named)), kept, as_overrides(overrides)
        )


def open_journal(folder: RunFolder, request: Request, overwrite: bool) -> Journal:
    path, asked = folder.adapting / "journal.json", asdict(request)
    existing = [*folder.results(), *folder.description(), *filter(Path.exists, [folder.log])]
    if overwrite and existing:
        log.info(f"What was in {folder} is now in {folder.set_aside(existing, 'overwritten')}.")
    elif existing and not path.exists():
        raise InputError(
            f"{existing[0]} exists. Choose another --output, or pass --overwrite to move it into "
            "set-aside."
        )
    journal = Journal(path, request.minutes)
    earlier = journal.stages.get("request", asked)
    if changed := [key for key in asked if asked[key] != earlier.get(key)]:
        if journal.stages.keys() & {"timing", "chosen"}:
            raise InputError(
                f"{folder} was adapted with other {shortlist(changed)}. Undo that change to "
                "continue it, choose another --output, or pass --overwrite to start afresh."
            )
        journal.forget()  # Nothing has been trained yet.
        shutil.rmtree(folder.adapting / "training", ignore_errors=True)
    elif journal.stages and not folder.adaptation.exists():
        log.info(f"Continuing in {folder}, after {journal.spent / 60:.1f} minutes of work.")
    journal.once("request", lambda: asked)
    return journal
