"""Find a beam search's weights, over all ranks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from asr.decoding.beam import BeamSearch
from asr.decoding.decoder import UtteranceScores, path_scores
from asr.evaluation.scoring import Scorer
from asr.system.system import System
from asr.text.counts import ErrorCounts

_LM_WEIGHTS = (0.0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_PATIENCE = 3

SearchWeights = tuple[float, float]


class TuningTrial(NamedTuple):
    lm_weight: float
    word_score: float
    wer: float


def tune(beam: BeamSearch, system: System, scorer: Scorer, split: str) -> list[TuningTrial]:
    """The best trial comes first.

    A heavier language model taxes each word, and wants a higher word score. So this raises the
    weight step by step, and at each step looks for the word score from where it last was.
    """
    group, start = scorer.group, (beam.config.lm_weight, beam.config.word_score)
    utterances: list[tuple[str, UtteranceScores]] = []
    for batch, output in scorer.passes(system, scorer.plan(split)):
        scores = path_scores(system.criterion, output.emissions, batch.packed.num_frames)
        utterances += zip(batch.references, scores)
    trials = []

    @functools.cache
    def rate(weights: SearchWeights) -> float:
        weighted, counts = beam.with_weights(*weights), ErrorCounts()
        for reference, scores in utterances:
            group.pulse.arrive()
            counts.add_transcript(reference, weighted.search(*scores)[0].text)
        scorer.stop.raise_if_agreed(group.start_sum(scorer.stop.votes())())
        trials.append(
            TuningTrial(*weights, sum(group.all_gather(counts), ErrorCounts()).summary()["wer"])
        )
        return trials[-1].wer

    def ranking(weights: SearchWeights) -> tuple[float, ...]:
        # Many tie on a small split, and the one nearest the start is then the safest.
        return rate(weights), abs(weights[0] - start[0]), abs(weights[1] - start[1])

    best, word_score, misses = start, 0.0, 0
    for lm_weight in _LM_WEIGHTS if beam.vocabulary.lm else start[:1]:
        word_score = _descend(lambda score, weight=lm_weight: ranking((weight, score)), word_score)
        best = min(best, (lm_weight, word_score), key=ranking)
        misses = 0 if rate((lm_weight, word_score)) <= rate(best) else misses + 1
        if misses == _PATIENCE:
            break
    return sorted(trials, key=lambda trial: (trial[:2] != best, trial.wer))


def _descend(ranking: Callable[..., tuple[float, ...]], word_score: float) -> float:
    while True:
        nearby = [word_score + step for step in (0, -1, 1, 2)]
        if (better := min(nearby, key=ranking)) == word_score:
            return word_score
        word_score = better
