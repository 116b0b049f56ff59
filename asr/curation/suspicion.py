"""How likely a transcript is wrong: how much better the model's own reading fits the audio.

A loss alone is high for hard audio too, which no text fits. The difference of two losses is not.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from asr.criteria import Criterion
from asr.data.batching.batch import Batch
from asr.system.system import Output
from asr.text import Preprocessor

CERTAIN = 1000.0  # The score of audio that cannot be read, or that is too short for its text.


class Suspicion(NamedTuple):
    position: int  # In its split.
    reference: str
    hypothesis: str
    score: float
    regret: float = 0.0  # The difference of the losses, in nats.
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
