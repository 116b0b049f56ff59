"""Keep a summary of a run's training text, so that the run can decode without its corpus."""

import collections
from dataclasses import dataclass, replace

import numpy as np

from asr.config import Config
from asr.data.dataset import Data
from asr.decoding.lm.arpa import as_arpa
from asr.decoding.lm.estimate import estimate
from asr.decoding.lm.units import as_sentences
from asr.runs.folder import RunFolder
from asr.support.files import as_json, stored_json
from asr.text import WORDSEP
from asr.text.scripts import has_words

FORMAT_VERSION = 1

_SAMPLE = 100_000  # Utterances. Reading every text of a large corpus takes minutes.
_SCRIPT_SAMPLE = 1000


@dataclass(frozen=True)
class TrainingText:
    counts: dict[str, int]  # How often each training word occurs.
    longest_seconds: float | None
    lm_order: int | None  # The order of the folder's lm.arpa.
    segmented: bool | None = None  # True if spaces separate the text's words, None if unknown.

    def is_segmented(self, tokens: list[str]) -> bool:
        if self.segmented is None:
            return WORDSEP in tokens and has_words([" ".join(self.counts)])
        return self.segmented

    def files(self, folder: RunFolder) -> dict[str, str]:
        return {folder.vocabulary.name: as_json({"version": FORMAT_VERSION, **vars(self)})}


def survey(data: Data) -> TrainingText:
    if not len(corpus := data.utterances("train", training=True)):
        return TrainingText({}, None, None)
    sample = np.linspace(0, len(corpus) - 1, min(len(corpus), _SAMPLE)).astype(int).tolist()
    texts = [corpus[position].text for position in sample]
    counts = collections.Counter(word for text in texts for word in text.split())
    segmented = has_words(texts[:: len(texts) // _SCRIPT_SAMPLE + 1])
    return TrainingText(dict(counts.most_common()), longest_seconds(data), None, segmented)


def longest_seconds(data: Data) -> float | None:
    """Return the length of the longest training utterance, which decides the run's windows."""
    return float(data.seconds("train", training=True).max(initial=0)) or None


def as_ngram(data: Data, order: int) -> str:
    """Estimate an n-gram model of the training text, and return it in ARPA format."""
    return "".join(as_arpa(estimate([as_sentences(data.texts())], order)))


def files(folder: RunFolder, config: Config, data: Data) -> dict[str, str]:
    order = None if config.decode.lm else config.decode.lm_order
    ngram = {folder.lm.name: as_ngram(data, order)} if order else {}
    return ngram | replace(survey(data), lm_order=order).files(folder)


def load(folder: RunFolder) -> TrainingText:
    """Read the folder's summary. It is empty for a folder from gtn_applications."""
    if not folder.vocabulary.exists():
        return TrainingText({}, None, None)
    with stored_json(folder.vocabulary, FORMAT_VERSION) as saved:
        counts, segmented = dict(saved["counts"]), saved.get("segmented")
        return TrainingText(counts, saved["longest_seconds"], saved["lm_order"], segmented)
