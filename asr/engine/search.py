"""Set up a run's beam search, and find its weights."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from asr.config import DecodeConfig
from asr.criteria import Criterion
from asr.decoding.beam import BeamSearch, Labels
from asr.decoding.lm import open_lm
from asr.decoding.words import Vocabulary, match_words, spellable
from asr.engine import vocabulary
from asr.engine.group import Group
from asr.errors import InputError
from asr.text import Preprocessor
from asr.text.counts import Counts

_LM_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_WORD_SCORES = (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.5)


class Scored(NamedTuple):
    """One utterance's path scores, on the host."""

    frames: ndarray
    transitions: ndarray | None


class Trial(NamedTuple):
    lm_weight: float
    word_score: float
    wer: float


@torch.no_grad()
def path_scores(criterion: Criterion, emissions: Tensor, lengths: Tensor) -> list[Scored]:
    frames, transitions = criterion.path_scores(emissions, lengths.to(emissions.device))
    moves = None if transitions is None else transitions.detach().cpu().numpy()
    return [Scored(row[:n].copy(), moves) for row, n in zip(frames.cpu().numpy(), lengths.tolist())]


def labels_of(criterion: Criterion, preprocessor: Preprocessor) -> Labels:
    return Labels(preprocessor.tokens, criterion.silent, criterion.num_replabels)


def open_vocabulary(
    config: DecodeConfig, run: Path, preprocessor: Preprocessor, lm_path: Path | None = None
) -> Vocabulary:
    """`lm_path` stands in for the run's own n-gram."""
    saved = vocabulary.load(run)
    if config.lm:
        lm_path = Path(config.lm)
    elif config.lm_order and not lm_path:
        if saved.lm_order != config.lm_order:
            raise InputError(
                f"{run} holds no {config.lm_order}-gram. Make one with asr.lm, and give it as --lm."
            )
        lm_path = run / "lm.arpa"
    if lm_path:
        lm = open_lm(lm_path)
        return Vocabulary(
            match_words(lm, str(lm_path), preprocessor, saved.counts), lm, config.lexicon
        )
    words = spellable(preprocessor.lexicon or saved.counts, preprocessor) if config.lexicon else {}
    if config.lexicon and not words:
        raise InputError(f"decode.lexicon: {run} lists no words. Give --lm or data.lexicon.")
    return Vocabulary(words, None, config.lexicon)


def tune(
    search: BeamSearch,
    utterances: Sequence[tuple[str, Scored]],
    group: Group,
    between: Callable[[], None],
) -> list[Trial]:
    """Try weights on this rank's share of (reference, scores), and give all trials, best first.

    It moves one weight at a time over its grid, until neither helps.
    """
    start = search.config.lm_weight, search.config.word_score
    rates: dict[tuple[float, float], float] = {}

    def rate(weights: tuple[float, float]) -> float:
        if weights not in rates:
            update = dict(zip(("lm_weight", "word_score"), weights), nbest=1)
            trial = BeamSearch(
                search.labels, search.vocabulary, search.config.model_copy(update=update)
            )
            counts = Counts()
            for reference, scored in utterances:
                group.pulse.arrive()
                counts.add_transcript(reference, trial(*scored)[0].text)
            rates[weights] = sum(group.all_gather(counts), Counts()).summary()["wer"]
            between()
        return rates[weights]

    def best_of(candidates: Iterable[tuple[float, float]]) -> tuple[float, float]:
        # Many tie on a small split, and the one nearest the start is then the safest.
        return min(
            candidates, key=lambda w: (rate(w), abs(w[0] - start[0]) + abs(w[1] - start[1]) / 2)
        )

    best, before = start, None
    while best != before:
        before = best
        if search.vocabulary.lm:
            best = best_of([best, *itertools.product(_LM_WEIGHTS, best[1:])])
        best = best_of([best, *itertools.product(best[:1], _WORD_SCORES)])
    return [
        Trial(*each, rates[each]) for each in sorted(rates, key=lambda w: (w != best, rates[w]))
    ]
