"""Score a split with a beam search, and find the search's weights, over all ranks."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from asr.data.batching.batch import Batch
from asr.decoding.beam import BeamSearch
from asr.distributed.signals import Stopped
from asr.evaluation.meters import Tally
from asr.evaluation.scoring import Scorer
from asr.runs.search import Scored, path_scores
from asr.system.system import Output, System
from asr.text.counts import Counts

_LM_WEIGHTS = (0.0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_PATIENCE = 3

Weights = tuple[float, float]


class Trial(NamedTuple):
    lm_weight: float
    word_score: float
    wer: float


def score(
    beam: BeamSearch, system: System, scorer: Scorer, split: str
) -> tuple[Tally, dict[int, Any]]:
    """The tally with the search's transcripts, and the n-best lists by position."""
    own: dict[int, Any] = {}

    def decode(position: int, _reference: str, scored: Scored) -> None:
        scorer.group.pulse.arrive()
        own[position] = [{"text": each.text, "score": each.score} for each in beam(*scored)]

    tally = _visit(system, scorer, split, decode)
    nbest = {key: value for part in scorer.group.all_gather(own) for key, value in part.items()}
    errors, transcripts = Counts(), []
    for each in tally.transcripts:  # Unreadable audio has no list, and stays all wrong.
        text = nbest[each.position][0]["text"] if each.position in nbest else ""
        errors.add_transcript(each.reference, text)
        transcripts.append(each._replace(hypothesis=text))
    counts = replace(
        tally.counts, word_errors=errors.word_errors, character_errors=errors.character_errors
    )
    return replace(tally, counts=counts, transcripts=transcripts), nbest


def tune(beam: BeamSearch, system: System, scorer: Scorer, split: str) -> list[Trial]:
    """The best trial comes first.

    A heavier language model taxes each word, and wants a higher word score. So this raises the
    weight step by step, and at each step looks for the word score from where it last was.
    """
    group, start = scorer.group, (beam.config.lm_weight, beam.config.word_score)
    utterances: list[tuple[int, str, Scored]] = []
    _visit(system, scorer, split, lambda *each: utterances.append(each))
    trials = []

    @functools.cache
    def rate(weights: Weights) -> float:
        search, counts = beam.with_weights(*weights), Counts()
        for _, reference, scored in utterances:
            group.pulse.arrive()
            counts.add_transcript(reference, search(*scored)[0].text)
        if number := scorer.stop.agreed(group.start_sum(scorer.stop.votes())()):
            raise Stopped(number)
        trials.append(Trial(*weights, sum(group.all_gather(counts), Counts()).summary()["wer"]))
        return trials[-1].wer

    def badness(weights: Weights) -> tuple[float, ...]:
        # Many tie on a small split, and the one nearest the start is then the safest.
        return rate(weights), abs(weights[0] - start[0]), abs(weights[1] - start[1])

    best, word_score, misses = start, 0.0, 0
    for lm_weight in _LM_WEIGHTS if beam.vocabulary.lm else start[:1]:
        word_score = _descend(lambda each, weight=lm_weight: badness((weight, each)), word_score)
        best = min(best, (lm_weight, word_score), key=badness)
        misses = 0 if rate((lm_weight, word_score)) <= rate(best) else misses + 1
        if misses == _PATIENCE:
            break
    return sorted(trials, key=lambda each: (each[:2] != best, each.wer))


def _descend(badness: Callable[..., tuple[float, ...]], word_score: float) -> float:
    while True:
        nearby = [word_score + step for step in (0, -1, 1, 2)]
        if (better := min(nearby, key=badness)) == word_score:
            return word_score
        word_score = better


def _visit(
    system: System, scorer: Scorer, split: str, use: Callable[[int, str, Scored], None]
) -> Tally:
    """Score a split, and hand each utterance's position, reference and path scores to `use`."""

    def on_batch(batch: Batch, output: Output) -> None:
        rows = path_scores(system.criterion, output.emissions, system.output_lengths(batch))
        for position, reference, scored in zip(batch.positions, batch.references, rows):
            use(position, reference, scored)

    return scorer.score(system, split, on_batch=on_batch)
