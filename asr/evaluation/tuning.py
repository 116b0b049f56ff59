"""Tune a beam search's weights over all ranks, on outputs that wait in a temporary file."""

import contextlib
import functools
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from asr.config import DecodeConfig
from asr.data.batching.examples import Example
from asr.decoding.hypothesis import Hypothesis
from asr.decoding.search import BeamSearch
from asr.decoding.text_scores import Weights
from asr.distributed.group import Group
from asr.evaluation.scoring import Scorer
from asr.inference.route import Decoded
from asr.support.files import writing_temporary_file
from asr.support.log import log
from asr.support.progress import with_progress
from asr.tasks.task import Task, Wanted
from asr.text.counts import ErrorCounts
from asr.text.normalised import alphabet_of, differ_in_style, normaliser_for
from asr.text.scripts import join_texts
from asr.text.significance import standard_errors_gained

FORMAT_VERSION = 1

Step = dict[str, float]

_LM_WEIGHTS = (0.0, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_PATIENCE = 3
_PASSAGES_AT_ONCE = 32
_WORD_STEPS: list[Step] = [{"word_score": step} for step in (-1, 1, 2)]
# With fewer in the validation set, a hotword can only do harm there, and its score would fall to 0.
_FEWEST_HOTWORDS = 20


class SpooledUtterance(NamedTuple):
    id: str
    reference: str
    offsets: list[int]  # Where each of its passages starts in the file.


class Spool:
    """This rank's outputs, in a file with no name, so that no one else writes the pickles."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.rewrite: Callable[[str], str] = str  # Applied to both sides before they are compared.
        self._utterances: list[SpooledUtterance] = []
        with writing_temporary_file():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, example: Example, decoded: Decoded) -> None:
        offsets = []
        for passage in decoded:
            offsets.append(self._file.tell())
            with writing_temporary_file():
                pickle.dump(passage.hypothesis, self._file)
                self._file.flush()
        self._utterances.append(SpooledUtterance(example.id, example.reference, offsets))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A full disk has been reported.
            self._file.close()

    def errors(self, beam: BeamSearch) -> ErrorCounts:
        counts = ErrorCounts()
        for reference, text in self._search([beam]):
            counts.add_transcript(reference, text)
        return sum(self._group.all_gather(counts), ErrorCounts())

    def beats(self, beam: BeamSearch, other: BeamSearch) -> bool:
        """Say whether `beam` wins by more than the standard error, paired by utterance.

        The best of dozens of trials is partly the luckiest, and its luck does not carry over.
        """
        units = str.split if beam.segmented else list
        errors = [
            [Levenshtein.distance(units(reference), units(text)) for text in texts]
            for reference, *texts in self._search([other, beam])
        ]
        return standard_errors_gained(*zip(*itertools.chain(*self._group.all_gather(errors)))) > 1

    def all_references(self) -> Iterator[str]:
        return itertools.chain(*self._group.all_gather([row.reference for row in self._utterances]))

    def count_hotwords(self, beam: BeamSearch) -> int:
        """Count the hotwords that occur in this rank's references."""
        gap = " " if beam.segmented else ""
        return sum(
            f"{gap}{phrase}{gap}" in f" {reference} "
            for name, reference, _ in self._utterances
            for phrase in beam.hotwords_for(name)
        )

    def _search(self, beams: list[BeamSearch]) -> Iterator[list[str]]:
        """Yield each of this rank's references, followed by each beam's hypothesis for it."""
        group, results = self._group, [self._best_texts(beam) for beam in beams]
        for _, reference, offsets in self._utterances:
            texts = (itertools.islice(result, len(offsets)) for result in results)
            yield list(map(self.rewrite, [reference, *map(join_texts, texts)]))
            group.arrive()
        group.stop.raise_if_agreed(group.start_sum(group.stop.votes())())

    def _best_texts(self, beam: BeamSearch) -> Iterator[str]:
        passages = ((self._load(at), row.id) for row in self._utterances for at in row.offsets)
        while batch := list(itertools.islice(passages, _PASSAGES_AT_ONCE)):
            yield from beam.best_texts(*zip(*batch))

    def _load(self, offset: int) -> Hypothesis:
        self._file.seek(offset)
        return pickle.load(self._file)


def tune(
    beam: BeamSearch, task: Task, scorer: Scorer, split: str
) -> tuple[BeamSearch, dict[str, Any]]:
    """Return the search with the best weights for `split`, and a record of trials, best first."""
    rates = ["wer", "cer"] if beam.segmented else ["cer", "wer"]  # CER first if there are no words.
    group, start = scorer.group, Weights.of(beam.config)
    trials: dict[Weights, dict[str, float]] = {}
    progress = with_progress(itertools.count(), "Trying weights", None, shown=group.rank == 0)

    def ranking(weights: Weights) -> tuple[float, ...]:
        if weights not in trials:
            next(progress)
            counts = spool.errors(beam.with_settings(**weights._asdict())).summary()
            trials[weights] = {rate: counts[rate] for rate in rates}
        # Many tie on a small split, and the one nearest the start is then the safest.
        return *trials[weights].values(), *(abs(new - old) for new, old in zip(weights, start))

    with contextlib.closing(Spool(group)) as spool:
        title = f"Running {split}"
        scorer.decode(task, scorer.plan(split), spool.add, title, wanted=Wanted(search=True))
        if differ_in_style(spool.all_references(), alphabet_of(beam.tokens)):
            spool.rewrite = functools.cache(normaliser_for(scorer.config.data.text.language).apply)
        has_hotwords = sum(group.all_gather(spool.count_hotwords(beam))) >= _FEWEST_HOTWORDS
        steps = _fine_steps(beam, has_hotwords)
        moved = {"lm_weight", *(name for step in steps for name in step)}
        searched = [name for name in Weights._fields if name in moved]
        usual = start._replace(**{name: getattr(DecodeConfig(), name) for name in searched})
        rough = _raise_lm_weight(ranking, usual) if beam.vocabulary.lm else start
        _descend(ranking, min(start, _descend(ranking, rough, _WORD_STEPS), key=ranking), steps)
        ranked = sorted(trials, key=ranking)
        best = beam.with_settings(**ranked[0]._asdict())
        # The given weights stay if the best beat them only by chance, unless those drop the LM.
        needs_proof = ranked[0] != start and best.needs_lm == beam.needs_lm
        chosen = ranked.index(start) if needs_proof and not spool.beats(best, beam) else 0
    progress.close()

    settings = [{name: getattr(weights, name) for name in searched} for weights in ranked]
    rows = [setting | trials[weights] for setting, weights in zip(settings, ranked)]
    _log_choice(rows, chosen, settings[chosen], split, rates[0])
    record = {"version": FORMAT_VERSION, "split": split, "rate": rates[0], "searched": searched}
    return beam.with_settings(**settings[chosen]), record | {"trials": rows, "chosen": chosen}


def _log_choice(rows: list[Step], chosen: int, setting: Step, split: str, rate: str) -> None:
    flags = " ".join(f"--{name} {value:g}" for name, value in setting.items())
    opening, lowest = f"Of {len(rows)} trials on {split},", rows[0][rate]
    if chosen:
        log.info(
            f"{opening} the lowest {rate.upper()} is {lowest:.3f}. That is within chance of the "
            f"{rows[chosen][rate]:.3f} of {flags}, so these stay."
        )
    else:
        log.info(f"{opening} {flags} gives the lowest {rate.upper()}, {lowest:.3f}.")


def _fine_steps(beam: BeamSearch, has_hotwords: bool) -> list[Step]:
    vocabulary = beam.vocabulary
    steps: list[Step] = [{"word_score": 0.5}]
    if vocabulary.lm:
        steps += [{"lm_weight": 0.05}, {"lm_weight": 0.15, "word_score": 0.5}]
    if vocabulary.lm and not vocabulary.closed:
        steps += [{"unknown_score": 2}]
    if vocabulary.scores_words and not vocabulary.closed:
        # The second leaves an unknown word of the usual length as it was.
        steps += [{"spelling_weight": 0.125}, {"spelling_weight": 0.25, "unknown_score": 2}]
    if has_hotwords:
        steps += [{"hotword_score": 0.5}]
    return [*steps, *({name: -size for name, size in step.items()} for step in steps)]


def _raise_lm_weight(ranking: Callable[[Weights], Any], usual: Weights) -> Weights:
    """Raise the LM weight from 0 in steps, each time tuning the word score from its last value.

    A heavier language model makes each word cost more, and so needs a higher word score.
    """
    best, latest, misses = usual._replace(lm_weight=0.0), usual, 0
    for lm_weight in _LM_WEIGHTS:
        latest = _descend(ranking, latest._replace(lm_weight=lm_weight), _WORD_STEPS)
        misses = 0 if ranking(latest)[0] <= ranking(best)[0] else misses + 1
        best = min(best, latest, key=ranking)
        if misses == _PATIENCE:
            break
    return best


def _descend(ranking: Callable[[Weights], Any], weights: Weights, steps: list[Step]) -> Weights:
    """Move by the best of the steps until none of them improves the ranking."""
    while True:
        moves = ({k: round(getattr(weights, k) + v, 3) for k, v in step.items()} for step in steps)
        nearby = (weights._replace(**move) for move in moves)
        allowed = (w for w in nearby if min(w.lm_weight, w.spelling_weight, w.hotword_score) >= 0)
        if (better := min([weights, *allowed], key=ranking)) == weights:
            return weights
        weights = better
