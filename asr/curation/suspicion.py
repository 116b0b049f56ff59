"""How likely a transcript is wrong: how much better the model's own reading fits the audio.

A loss alone is high for hard audio too, which no text fits. The difference of two losses is not.
A model soon learns to say nothing where its training text lacks words, so a text that is short for
its audio is suspect as well.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from asr.criteria import Criterion
from asr.data.batching.batch import Batch
from asr.system.system import Output
from asr.text import Preprocessor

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


def judge(
    batch: Batch, output: Output, criterion: Criterion, preprocessor: Preprocessor
) -> Iterator[Suspicion]:
    for example in batch.failed:
        yield Suspicion(example.position, example.reference, "", CERTAIN, error=example.error or "")
    if not batch.ids:
        return
    emissions, lengths = output.emissions.float(), batch.packed.num_frames
    paths = zip(output.labels.tolist(), output.num_labels.tolist())
    tokens = [criterion.unpack(labels[:count]) for labels, count in paths]
    readings = list(map(torch.tensor, tokens))
    if preprocessor.grapheme_targets:
        units = ("".join(preprocessor.tokens[token] for token in row) for row in tokens)
        readings = [preprocessor.encode(list(written)) for written in units]
    given, own = (
        criterion.loss(emissions, [criterion.pack(row.long()) for row in targets], lengths).tolist()
        for targets in (batch.targets, readings)
    )
    for row, (position, reference) in enumerate(zip(batch.positions, batch.references)):
        hypothesis = preprocessor.words_of(tokens[row])
        # With garbage, a best path need not be one that its own tokens allow.
        regret = max(given[row] - own[row], 0) if math.isfinite(own[row]) else given[row]
        if math.isfinite(regret):
            score = regret / math.sqrt(max(len(reference), len(hypothesis), 1))
            yield Suspicion(position, reference, hypothesis, round(score, 3), round(regret, 3))
        else:
            error = "The text is too long for the audio."
            yield Suspicion(position, reference, hypothesis, CERTAIN, error=error)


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
