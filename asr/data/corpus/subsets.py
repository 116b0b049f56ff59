"""Open the subsets that make up a split, in the run's own corpus or in one of `data.mix`."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType

from numpy import ndarray

from asr.config import CorpusConfig, DataConfig
from asr.data.cache import cache_root
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.corrected import Corrections
from asr.data.corpus.everything import unlisted_recordings
from asr.data.corpus.index import Index
from asr.data.corpus.indexing import open_index
from asr.data.readers.modules import load_module, reads_utterances
from asr.data.readers.source import MissingSplit
from asr.data.readers.split_names import SPLITS, split_named_in
from asr.support.errors import InputError, shortlist
from asr.support.log import log

Rows = tuple[Index, ndarray | None]  # Positions in an index, or None for all of them.


class Subsets:
    def __init__(self, config: DataConfig, module: ModuleType, say: Callable[[str], None]) -> None:
        self._config, self._module, self._say = config, module, say
        self._indexes: dict[tuple[str, str], Index] = {}
        self._has_checked_unlisted = False

    def of(self, split: str, corpus: CorpusConfig | None = None) -> Corpus:
        """Return all that a corpus lists for a split. The default is the run's own corpus."""
        corpus = corpus or self._config
        makes_data = getattr(self._module_of(corpus), "MAKES_DATA", False)
        if not Path(corpus.data_path).exists() and not makes_data:
            raise InputError(f"data.data_path: {corpus.data_path} does not exist. Correct it.")
        parts: list[Rows] = []
        for name in corpus.splits.get(split) or [split]:
            try:
                index = self._index(corpus, name)
                parts.append((index, self._training_rows(index) if split == "train" else None))
            except MissingSplit:
                if not (marked := list(self._marked_rows(corpus, name))):
                    raise
                parts += marked
        weight = corpus.weight if split == "train" else 1.0
        first, *others = (Corpus([index], [weight], rows) for index, rows in parts)
        return sum(others, first).without_dropped()

    @functools.cached_property
    def corrections(self) -> Corrections | None:
        config = self._config
        if not config.corrections:
            return None
        return Corrections(config.corrections, config.text, cache_root(config.cache_dir))

    def files_read(self) -> Iterator[str]:
        """Yield the paths of the lists and the audio of every subset that has been opened."""
        for index in self._indexes.values():
            yield from index.meta["consulted"]
            # The utterances of a long recording or a shard follow one another.
            sources = (source for source, _, _ in index.recordings())
            yield from (source for source, _ in itertools.groupby(sources))

    def report_unlisted_recordings(self, scored: Iterable[str]) -> None:
        """Report, once, which recordings below the corpora's folders are in no split."""
        if self._has_checked_unlisted or not log.isEnabledFor(logging.INFO):
            return
        self._has_checked_unlisted = True
        corpora = [c for c in (self._config, *self._config.mix) if Path(c.data_path).is_dir()]
        for corpus in corpora:
            for split in dict.fromkeys(["validation", "test", *corpus.splits, *scored]):
                with contextlib.suppress(InputError):
                    self.of(split, corpus)
        for corpus in corpora:
            if paths := unlisted_recordings(corpus.data_path, self._indexes.values()):
                self._say(
                    f"{len(paths):,} recordings in {corpus.data_path} are in no split: "
                    f"{shortlist(paths)}. List them, or name their folders in data.splits."
                )

    def _module_of(self, corpus: CorpusConfig) -> ModuleType:
        module = self._module if corpus is self._config else load_module(corpus.dataset)
        if not reads_utterances(module):
            raise InputError(f"data.mix: {corpus.dataset} has no read_split, so it cannot mix.")
        return module

    def _index(self, corpus: CorpusConfig, subset: str) -> Index:
        key = (corpus.model_dump_json(), subset)
        if key not in self._indexes:
            cache = cache_root(self._config.cache_dir)
            index = open_index(self._module_of(corpus), corpus, subset, self._config.text, cache)
            for note in index.meta["notes"]:
                self._say(note)
            self._indexes[key] = self.corrections.applied_to(index) if self.corrections else index
        return self._indexes[key]

    def _training_rows(self, index: Index) -> ndarray | None:
        """Return the rows that the list's split column gives to training, or None without one."""
        if (mask := index.split_mask("train")) is None or not mask.any():
            return None
        usual = [index.split_mask(name) for name in SPLITS]
        if rest := len(index) - sum(int(rows.sum()) for rows in usual if rows is not None):
            cells = [cell for cell in index.meta["splits"] if not split_named_in(cell)]
            self._say(
                f"{rest:,} rows of {index[0].origin.rpartition(', ')[0]} are in none of the usual "
                f"splits, since theirs is {shortlist(map(repr, cells))}. data.splits can name that."
            )
        return mask.nonzero()[0]

    def _marked_rows(self, corpus: CorpusConfig, name: str) -> Iterator[Rows]:
        """Yield the rows of the training lists whose split column gives them to this subset."""
        lists = []
        for subset in corpus.splits.get("train", []):
            with contextlib.suppress(InputError):
                lists.append(self._index(corpus, subset))
        with contextlib.suppress(InputError):  # data.splits may name only values of the column.
            lists = lists or [self._index(corpus, "train")]
        for index in lists:
            if (mask := index.split_mask(name)) is not None and mask.any():
                yield index, mask.nonzero()[0]
