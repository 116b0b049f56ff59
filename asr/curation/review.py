"""List the utterances of an audit or a manifest for a person to hear, and keep their decisions."""

import itertools
import json
import math
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pydantic

from asr.config import DataConfig
from asr.data.corpus import corrections, identity
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.corrections import Correction, CorrectionsFile, Decision
from asr.data.corpus.splits import EVERYTHING, Splits
from asr.data.readers.modules import load_module
from asr.data.readers.segments import as_seconds
from asr.data.utterance import Audio, ModelLabelled
from asr.runs.run import Run
from asr.support.errors import InputError
from asr.support.files import read_lines, writing
from asr.support.log import log, silenced

_LINES_LOOKED_AT = 20


class Item(NamedTuple):
    id: str
    identity: str
    audio: Audio
    text: str
    score: float | None  # An audit's suspicion, or a label's confidence.
    hypothesis: str | None = None  # What the model wrote, if an audit has it.
    remark: str = ""
    is_model_labelled: bool = False


class _AuditRow(pydantic.BaseModel):
    id: str
    hypothesis: str
    score: float | None
    origin: str = ""
    error: str = ""
    identity: str = ""
    text: str | None = None
    audio: Audio | None = None


class Review:
    """The utterances are numbered from 0, the most doubtful first. Any thread may call a method."""

    def __init__(self, path: Path, output: Path | None, run: Run) -> None:
        self.path, self._lock = path, threading.Lock()
        if path.is_dir():
            raise InputError(f"--review {path} is a folder. Give an audit or one manifest.")
        self.file = CorrectionsFile(output or path.with_suffix(corrections.SUFFIX))
        self.file.current()
        with writing(self.file.path, advice="Give a place that you can write to as --corrections."):
            tempfile.TemporaryFile(dir=self.file.path.parent).close()
        self.kind: Literal["audit", "manifest"] = "audit" if _is_audit(path) else "manifest"
        read = _read_audit if self.kind == "audit" else _read_manifest
        self.item, self._identities = read(path, run)
        if not self._identities:
            raise InputError(f"{path} has no utterance whose audio can be found. Check its paths.")

    def __len__(self) -> int:
        return len(self._identities)

    def decision(self, number: int) -> Correction | None:
        with self._lock:
            return self.file.current().get(self._identities[number])

    def decisions(self) -> list[Decision | None]:
        with self._lock:
            found = map(self.file.current().get, self._identities)
            return [correction.decision if correction else None for correction in found]

    def decide(self, number: int, decision: Decision, text: str = "") -> None:
        """Store a decision. Whether a kept text is accepted or edited follows from the text."""
        item, text = self.item(number), " ".join(text.split())
        corrections.check_text(text, item.id)
        with self._lock:
            before = self.file.current().get(item.identity)
            if decision in ("accept", "edit"):
                # A later audit shows an edit as the text. Accepting that must keep it an edit.
                stays_edit = bool(before and before.decision == "edit" and before.text == text)
                decision = "accept" if text == item.text and not stays_edit else "edit"
            self.file.add(Correction(item.identity, decision, text), item.id, item.text)


_Items = tuple[Callable[[int], Item], Sequence[str]]  # Each number's item, and its identity.


def _is_audit(path: Path) -> bool:
    start = "".join(line for _, line in itertools.islice(read_lines(path), _LINES_LOOKED_AT))
    if not start:
        raise InputError(f"{path} is empty. Give an audit, or a manifest from asr.label.")
    return all(f'"{key}":' in start for key in ("reference", "hypothesis", "regret"))


def _read_manifest(path: Path, run: Run) -> _Items:
    """Read it under none of the run's rules of text, since a person edits it as it was written."""
    config = DataConfig(dataset="auto", data_path=str(path), score_by=["score"], on_error="skip")
    corpus = Splits(config, load_module("auto"), run.config.seed).usable(EVERYTHING)
    scores = [as_seconds((utterance.columns or {}).get("score")) for utterance in corpus]
    order = np.argsort([math.inf if s is None else s for s in scores], kind="stable").tolist()

    def item(number: int) -> Item:
        return _item_of(corpus, order[number])._replace(score=scores[order[number]])

    return item, list(map(identity.as_text, corpus.identities[order]))


def _item_of(corpus: Corpus, position: int) -> Item:
    utterance, written = corpus[position], identity.as_text(corpus.identity_of(position))
    item = Item(utterance.id, written, utterance.audio, utterance.text, None)
    return item._replace(is_model_labelled=isinstance(utterance, ModelLabelled))


def _read_audit(path: Path, run: Run) -> _Items:
    rows = [_parse(line, f"{path}, line {number}") for number, line in read_lines(path)]
    items = list(map(_stated_item, rows))
    if not all(items):
        try:
            find = _finder(run)
        except InputError as error:
            if not any(items):
                raise InputError(
                    f"The audio of {path} cannot be found. Give its corpus as --data. {error}"
                ) from None
        else:
            items = [item or find(row) for item, row in zip(items, rows)]
    if lost := [row.id for item, row in zip(items, rows) if not item]:
        log.warning(
            f"The audio of {len(lost):,} utterances of {path} cannot be found, such as {lost[0]}. "
            "If their corpus has moved, give it as --data."
        )
    found = [
        item._replace(score=row.score, hypothesis=row.hypothesis, remark=row.error)
        for item, row in zip(items, rows)
        if item
    ]
    return found.__getitem__, [item.identity for item in found]


def _parse(line: str, origin: str) -> _AuditRow:
    try:
        row = _AuditRow.model_validate(json.loads(line))
    except pydantic.ValidationError as error:
        key = next(iter(error.errors()[0]["loc"]), "id")
        raise InputError(f'{origin}: its "{key}" is missing or wrong. Audit again.') from None
    except (ValueError, RecursionError):
        raise InputError(f"{origin}: not a line of JSON. Mend it, or audit again.") from None
    if row.identity and not identity.is_identity(row.identity):
        raise InputError(f"{origin}: {row.identity!r} is no identity. Audit again.")
    return row


def _stated_item(row: _AuditRow) -> Item | None:
    """Take an utterance from its row. A command is run only if the run's own corpus names it."""
    if not (row.audio and row.identity) or row.text is None or row.audio.kind == "command":
        return None
    is_there = bool(row.error) or Path(row.audio.source).is_file()
    text = " ".join(row.text.split())
    return Item(row.id, row.identity, row.audio, text, None) if is_there else None


def _finder(run: Run) -> Callable[[_AuditRow], Item | None]:
    """Return a function that finds a row's utterance in the run's corpus."""
    splits = run.data.utterance_splits("A review")
    with silenced():
        first, *others = map(splits.whole, [EVERYTHING] if run.is_new_corpus else splits.names())
    corpus = sum(others, first)
    positions: dict[Any, list[int]] = {}
    for position, (utterance, each) in enumerate(zip(corpus, corpus.identities)):
        for key in (identity.as_text(each), (utterance.id, utterance.origin), (utterance.id,)):
            positions.setdefault(key, []).append(position)

    def find(row: _AuditRow) -> Item | None:
        if row.identity in positions:
            return _item_of(corpus, positions[row.identity][0])
        named = positions.get((row.id, row.origin)) or positions.get((row.id,), [])
        return _item_of(corpus, named[0]) if len(named) == 1 and not row.identity else None

    return find
