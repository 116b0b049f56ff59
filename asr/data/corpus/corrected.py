"""Lay `data.corrections` over an index. Neither the corpus nor its index is rewritten."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asr.config import TextConfig
from asr.data.cache import cached
from asr.data.corpus import corrections, identity
from asr.data.corpus.corrections import Correction
from asr.data.corpus.index import Index
from asr.data.corpus.indexing import count_characters
from asr.data.hashing import digest
from asr.data.utterance import Utterance
from asr.support.files import file_state
from asr.text.normalise import normalise
from asr.text.normalised import normaliser_for
from asr.text.scripts import TAG


class _Change(NamedTuple):
    text: str | None = None  # As the person wrote it. None leaves the corpus's text.
    origin: str = ""
    is_dropped: bool = False


class Corrections:
    """The decisions of some files, of which a later one overrules an earlier one."""

    def __init__(self, paths: Sequence[str], text: TextConfig, cache: Path) -> None:
        self._text, self._decisions = text, _snapshot(paths, cache)
        self._identities = identity.from_texts(each.identity for each in self._decisions)
        self._is_used = np.zeros(len(self._decisions), bool)

    def applied_to(self, index: Index) -> Index:
        changes: dict[int, _Change] = {}
        plain = normaliser_for(None).apply
        for position, number in identity.matches(index.identities, self._identities):
            _, decision, text, origin = self._decisions[number]
            before, self._is_used[number] = changes.get(position, _Change()), True
            present = index[position].text if before.text is None else before.text
            # An audit shows a text under its run's rules, so accepting it must not cost the corpus
            # its case and punctuation. But words that nobody has heard must not pass as accepted.
            is_same = decision == "accept" and plain(present) == plain(text)
            if decision == "drop" or is_same:
                changes[position] = before._replace(is_dropped=decision == "drop")
            else:
                changes[position] = _Change(text, origin)
        return CorrectedIndex(index.folder, changes, self._text) if changes else index

    def summary(self) -> str:
        """Say what the decisions have done to the indexes that they were applied to so far."""
        used = (each.decision for each, is_used in zip(self._decisions, self._is_used) if is_used)
        counts = collections.Counter(used)
        summary = (
            f"data.corrections accepts {counts['accept']:,} texts, edits {counts['edit']:,} and "
            f"drops {counts['drop']:,} utterances."
        )
        if len(unused := (~self._is_used).nonzero()[0]):
            summary += (
                f" {len(unused):,} decisions are about audio that this data lacks, such as "
                f"{self._decisions[unused[0]].origin}."
            )
        return summary


class CorrectedIndex(Index):
    """A person has heard each changed utterance, so none of them counts as a model's label."""

    def __init__(self, folder: Path, changes: dict[int, _Change], config: TextConfig) -> None:
        super().__init__(folder)
        self._changes, self._config = changes, config
        self.dropped = [position for position, change in changes.items() if change.is_dropped]
        self.model_labelled = np.array(self.model_labelled)
        self.model_labelled[list(changes)] = False
        self._texts = {
            position: normalise(change.text, config)
            for position, change in changes.items()
            if change.text is not None and not change.is_dropped
        }
        old = [Index.__getitem__(self, position) for position in [*self.dropped, *self._texts]]
        has_tags, counts = config.tags == "token", collections.Counter(self.characters)
        counts -= count_characters([utterance.text for utterance in old], has_tags)
        self.characters = counts + count_characters(list(self._texts.values()), has_tags)
        gone = {utterance.origin for utterance in old[: len(self.dropped)]}
        self.findings = [finding for finding in self.findings if finding.origin not in gone]
        if old:
            self.meta["fingerprint"] = digest(self.meta["fingerprint"], self._texts, self.dropped)

    def __getitem__(self, position: int) -> Utterance:
        utterance = super().__getitem__(position)
        if (text := self._texts.get(int(position))) is None:
            return utterance
        return utterance._replace(text=text, origin=self._changes[int(position)].origin)

    def tags(self) -> dict[int, list[str]]:
        written = {n: TAG.findall(self._changes[n].text or "") for n in self._texts}
        return {position: tags for position, tags in (super().tags() | written).items() if tags}

    def __reduce__(self) -> tuple[Any, ...]:
        return CorrectedIndex, (self.folder, self._changes, self._config)


def _snapshot(paths: Sequence[str], cache: Path) -> list[Correction]:
    """Read the files through the cache, so that all ranks agree even while a review goes on."""

    def states() -> str:
        return json.dumps(list(map(file_state, paths)))

    def build(folder: Path) -> None:
        (folder / "states.json").write_text(states(), encoding="ascii")
        decisions = [each for path in paths for each in corrections.read(Path(path)).values()]
        (folder / "decisions.json").write_text(json.dumps(decisions), encoding="ascii")

    def is_current(folder: Path) -> bool:
        load(folder)
        return (folder / "states.json").read_text(encoding="ascii") == states()

    def load(folder: Path) -> list[Correction]:
        return list(map(Correction._make, json.loads((folder / "decisions.json").read_bytes())))

    name = digest(corrections.FORMAT_VERSION, paths)
    return cached(cache / "corrections" / name, is_current, build, load)
