"""How likely a transcript is wrong: how much better the model's own reading fits the audio.

A loss alone is high for hard audio too, which no text fits. The difference of two losses is not.
A model soon learns to say nothing where its training text lacks words, so a text that is short for
its audio is suspect as well.
"""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from asr.alignment.aligner import Aligner
from asr.alignment.emissions import RecordingEmissions
from asr.data.batching.examples import Example
from asr.decoding.hypothesis import Passage
from asr.decoding.words import WordTimer
from asr.inference.route import Decoded
from asr.tasks.task import Task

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

    def __init__(self, task: Task) -> None:
        self._aligner, self._timer = Aligner.of(task), WordTimer(task.tokenizer.tokens)
        self.suspicions: list[Suspicion] = []

    def add(self, example: Example, decoded: Decoded) -> None:
        passages = []

        def noted() -> Iterator[Passage]:
            for passage in decoded:
                hypothesis = replace(passage.hypothesis, frames=None)
                passages.append(replace(passage, hypothesis=hypothesis))
                yield passage

        with tempfile.TemporaryFile() as file:
            reading = RecordingEmissions(noted(), self._aligner.labels, file)
            if (whole := decoded.whole) and whole.loss:
                regret = self._aligner.loss_regret(example.target, whole.passage.hypothesis)
            else:
                regret = self._aligner.aligned_regret(example.reference, reading)
        hypothesis = self._timer.transcript(passages).text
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
