"""How likely a transcript is wrong: how much better the model's own reading fits the audio.

A loss alone is high for hard audio too, which no text fits. The difference of two losses is not.
A model soon learns to say nothing where its training text lacks words, so a text that is short for
its audio is suspect as well.
"""

import copy
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asr.criteria import Criterion
from asr.data.batching.examples import Example
from asr.decoding.decoder import Labels
from asr.decoding.gaps import MOST_REGRET
from asr.inference.alignment.aligner import TO_KEEP_WORDS, Aligner
from asr.inference.alignment.reading import Reading
from asr.inference.passage import Passage
from asr.inference.route import Decoded
from asr.inference.wording import Wording
from asr.text import Preprocessor
from asr.text.known import known_words

CERTAIN = 1000.0  # The score of audio that cannot be read, or that is too short for its text.
# Pauses and slow speech make a text sparse too, so this alone must not exclude it.
MAX_SPARSENESS = 4.0
_SPREAD_PER_MAD = 1.4826  # Of a normal distribution.
_LEAST_SPREAD = 0.5  # For a corpus that is too small or too even to tell.


class Suspicion(NamedTuple):
    position: int  # In its split.
    reference: str
    hypothesis: str
    score: float
    regret: float = 0.0  # The difference of the losses, in nats.
    sparseness: float = 0.0  # By how many standard deviations beyond one the text is too short.
    error: str = ""


class Judge:
    """Collects a suspicion for each utterance. It computes on the host."""

    def __init__(self, criterion: Criterion, preprocessor: Preprocessor) -> None:
        self._criterion, self._preprocessor = copy.deepcopy(criterion).cpu(), preprocessor
        self._labels = Labels.of(criterion, preprocessor.tokens)
        self._wording = Wording(self._labels)
        self._aligner = Aligner(self._criterion, preprocessor, self._labels)
        self.suspicions: list[Suspicion] = []

    def add(self, example: Example, decoded: Decoded) -> None:
        passages = []

        def noted() -> Iterator[Passage]:
            for passage in decoded:
                passages.append(replace(passage, scores=None))
                yield passage

        with tempfile.TemporaryFile() as file:
            reading = Reading(noted(), self._labels, file)
            if (whole := decoded.whole) and whole.loss and whole.emissions is not None:
                regret = self.regret(example.target, whole.emissions, whole.passage.path)
            else:
                regret = self._aligned_regret(example.reference, reading)
        hypothesis = self._wording.transcript(passages).text
        names = example.position, example.reference, hypothesis
        if math.isfinite(regret):
            score = regret / math.sqrt(max(len(example.reference), len(hypothesis), 1))
            self.suspicions.append(Suspicion(*names, round(score, 3), round(regret, 3)))
        else:
            error = "The text is too long for the audio."
            self.suspicions.append(Suspicion(*names, CERTAIN, error=error))

    def add_unreadable(self, example: Example) -> None:
        names = example.position, example.reference, ""
        self.suspicions.append(Suspicion(*names, CERTAIN, error=example.error or ""))

    def regret(self, target: Tensor, emissions: ndarray, path: ndarray) -> float:
        """The target's loss, less that of the text on the model's own path."""
        criterion, preprocessor = self._criterion, self._preprocessor
        tokens = criterion.unpack(self._labels.collapse(path))
        reading = torch.tensor(tokens)
        if preprocessor.grapheme_targets:
            reading = preprocessor.encode(list("".join(preprocessor.tokens[t] for t in tokens)))
        labels = [criterion.pack(row.long()) for row in (target, reading)]
        twice, lengths = torch.from_numpy(np.stack([emissions] * 2)), torch.tensor([len(path)] * 2)
        given, best = criterion.loss(twice, labels, lengths).tolist()
        # With garbage, a best path need not be one that its own tokens allow.
        return max(given - best, 0) if math.isfinite(best) else given

    def _aligned_regret(self, reference: str, reading: Reading) -> float:
        """For a recording of several windows, whose loss would take memory by its length squared.

        It is the regret along the text's alignment, with the most that a token can have for each
        token that only the text or only the speech has.
        """
        words = known_words(reference, self._preprocessor)
        regret, unmatched = 0.0, len(reference) + len(reading.letters)
        if words and len(reading):
            places, regrets = self._aligner.find(reading, words, TO_KEEP_WORDS)
            unmatched = sum(len(word.text) for word, place in zip(words, places) if not place)
            unmatched += int(np.isnan(regrets[reading.letter_frames]).sum())
            regret = float(np.nansum(regrets))
        return regret + MOST_REGRET * unmatched / reading.letters_a_token


def ranking(found: Sequence[Suspicion], seconds: ndarray) -> list[Suspicion]:
    """The most suspect first, with sparseness in the scores. `seconds` has each position's."""
    judged = [own for own in found if not own.error]
    letters = np.array([len(own.reference) for own in judged])
    sparseness = _sparseness(letters, seconds[[own.position for own in judged]])
    scored = [
        own._replace(score=round(own.score + sparse, 3), sparseness=round(sparse, 3))
        for own, sparse in zip(judged, sparseness.tolist())
    ]
    scored += [own for own in found if own.error]
    return sorted(scored, key=lambda own: (-own.score, own.position))


def _sparseness(letters: ndarray, seconds: ndarray) -> ndarray:
    """Medians give the usual rate of speech and its spread, which wrong texts hardly move."""
    if not len(letters):
        return letters
    expected = np.median(letters / seconds) * seconds
    missing = (expected - letters) / np.sqrt(expected + 1)
    spread = max(_SPREAD_PER_MAD * np.median(abs(missing)), _LEAST_SPREAD)
    return np.clip(missing / spread - 1, 0, MAX_SPARSENESS)
