"""Score a split with a beam search, and find the search's weights, over all ranks."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from asr.data.batch import Batch
from asr.decoding.beam import BeamSearch
from asr.engine.meters import Tally
from asr.engine.scoring import Scorer
from asr.engine.search import Scored, path_scores
from asr.engine.signals import Stopped
from asr.engine.system import Output, System
from asr.text.counts import Counts

_LM_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_WORD_SCORES = (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.5)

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
    """Move one weight at a time over its grid until neither helps. The best trial comes first."""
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

    def best_of(candidates: Iterable[Weights]) -> Weights:
        # Many tie on a small split, and the one nearest the start is then the safest.
        return min(candidates, key=lambda w: (rate(w), abs(w[0] - start[0]), abs(w[1] - start[1])))

    best, before = start, None
    while best != before:
        before = best
        if beam.vocabulary.lm:
            best = best_of([best, *itertools.product(_LM_WEIGHTS, best[1:])])
        best = best_of([best, *itertools.product(best[:1], _WORD_SCORES)])
    return sorted(trials, key=lambda each: (each[:2] != best, each.wer))


def _visit(
    system: System, scorer: Scorer, split: str, use: Callable[[int, str, Scored], None]
) -> Tally:
    """Score a split, and hand each utterance's position, reference and path scores to `use`."""

    def on_batch(batch: Batch, output: Output) -> None:
        rows = path_scores(system.criterion, output.emissions, system.output_lengths(batch))
        for position, reference, scored in zip(batch.positions, batch.references, rows):
            use(position, reference, scored)

    return scorer.score(system, split, on_batch=on_batch)
