"""An evaluation's beam search. It is checked before the ranks start, and each opens it again."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asr.config import Config
from asr.criteria import Criterion
from asr.data.batching.examples import CorpusExamples
from asr.data.dataset import Data
from asr.decoding.beam import BeamSearch
from asr.decoding.hotwords import read_hotwords
from asr.decoding.vocabulary import Vocabulary
from asr.evaluation.meters import Tally
from asr.runs import training_text
from asr.runs.decoding import search, tuned
from asr.runs.decoding.fitted_data import FittedData
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.text.fitting import TextFitter
from asr.text.mistakes import listed_rates


class Searcher:
    def __init__(self, config: Config, run: Path, data: Data, hotwords: Path | None) -> None:
        self._config, self._run, self._preprocessor = config, run, data.preprocessor
        self._hotwords_file = hotwords
        self.hotwords = read_hotwords(hotwords, TextFitter(data.preprocessor)) if hotwords else {}
        self._saved = training_text.load(run)
        self._segmented = self._saved.is_segmented(data.preprocessor)
        order = None if config.decode.lm else config.decode.lm_order
        is_lacking = order and order != self._saved.lm_order
        self._ngram = training_text.own_ngram(data, order) if order and is_lacking else None
        self._vocabulary: Vocabulary | None = self._open_vocabulary()

    def check_ids(self, data: Data, split: str) -> None:
        """Where each utterance has hotwords of its own."""
        examples = data.examples(split)
        if not self.hotwords or None in self.hotwords or not isinstance(examples, CorpusExamples):
            return
        missing = [each.id for each in examples.corpus if each.id not in self.hotwords]
        found = f"{self._hotwords_file} has no list for {shortlist(missing)}."
        if len(missing) == len(examples):
            raise InputError(f"{found} Give each line the id of its utterance.")
        if missing:
            log.warning(f"{found} They are searched without hotwords.")

    def beam(self, criterion: Criterion) -> BeamSearch:
        self._vocabulary = words = self._vocabulary or self._open_vocabulary()
        tokens, settings = self._preprocessor.tokens, self._config.decode
        search = BeamSearch(criterion, tokens, words, settings, self._segmented)
        return search.with_hotwords(self.hotwords)

    def save(self, beam: BeamSearch, fitted_on: FittedData) -> None:
        with self._lm_file() as path:
            tuned.save(self._run, beam.config, path if beam.needs_lm else None, fitted_on)

    def listed_rates(self, tally: Tally) -> dict[str, Any]:
        rows, for_all = tally.transcripts, self.hotwords.get(None, [])
        texts = [(row.reference, row.hypothesis) for row in rows]
        return listed_rates(texts, (self.hotwords.get(row.id, for_all) for row in rows))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_vocabulary": None}

    def _open_vocabulary(self) -> Vocabulary:
        is_temporary = bool(self._ngram)
        with self._lm_file() as path:
            return search.open_vocabulary(
                self._config, self._run, self._saved, self._preprocessor, path, is_temporary
            )

    @contextlib.contextmanager
    def _lm_file(self) -> Iterator[Path | None]:
        if not self._ngram:
            yield search.lm_file(self._config, self._run, self._saved)
            return
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as file:
            print(self._ngram, file=file, flush=True)
            yield Path(file.name)
