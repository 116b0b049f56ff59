"""Open a run's beam search, with its words and its language model."""

import tempfile
from pathlib import Path

from asr.decoding.lm.loading import open_lm
from asr.decoding.matching import match_vocabulary, writable_words
from asr.decoding.search import BeamSearch
from asr.decoding.vocabulary import Vocabulary
from asr.runs import training_text
from asr.runs.run import Run
from asr.support.errors import InputError
from asr.support.log import log_once
from asr.tasks.task import Task


class RunSearch:
    """A run's search. `may_estimate` estimates an n-gram that the run lacks from its corpus."""

    def __init__(self, run: Run, may_estimate: bool = False) -> None:
        self._run, self.settings = run, run.search_settings
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self.lm_path = Path(self.settings.lm) if self.settings.lm else None
        if self.lm_path or not (order := self.settings.lm_order):
            return
        if order == run.text.lm_order:
            self.lm_path = run.folder.lm
        elif may_estimate:
            self._scratch = tempfile.TemporaryDirectory()
            self.lm_path = Path(self._scratch.name, "estimated.arpa")
            self.lm_path.write_text(training_text.as_ngram(run.data, order), encoding="utf-8")
        else:
            raise InputError(
                f"{run.folder} holds no {order}-gram. Make one with asr.lm, and give it as --lm."
            )

    def beam(self, task: Task) -> BeamSearch:
        run, settings, closed = self._run, self.settings, self.settings.lexicon
        tokenizer, counts = run.tokenizer, run.text.counts
        segmented = run.text.is_segmented(tokenizer.tokens)
        if self.lm_path:
            lm = open_lm(self.lm_path, bool(self._scratch))
            vocabulary = match_vocabulary(
                lm, str(self.lm_path), tokenizer, counts, closed, segmented
            )
        else:
            words = writable_words(tokenizer.lexicon or counts, tokenizer) if closed else {}
            vocabulary = Vocabulary(words, None, closed)
        if closed and not vocabulary.num_words:
            raise InputError(
                f"decode.lexicon: {run.folder} lists no words that it can write. Give "
                "data.lexicon, or a model of words as --lm."
            )
        if vocabulary.scores_words and not closed and not settings.spelling_weight:
            log_once(
                "With decode.spelling_weight 0, long unknown words cost no more than short ones, "
                "which glues words together. Try --spelling_weight 1 --unknown_score 0, or --tune."
            )
        return task.beam_search(vocabulary, settings, segmented)
