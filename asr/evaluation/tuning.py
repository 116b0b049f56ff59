"""Tune a beam search's weights over all ranks, on frame scores that wait in a temporary file."""

import contextlib
import itertools
import math
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from asr.config import DecodeConfig
from asr.data.batching.examples import Example
from asr.decoding.beam import BeamSearch
from asr.decoding.hypothesis import Hypothesis
from asr.decoding.text_scores import Weights
from asr.evaluation.scoring import Scorer
from asr.inference.route import Decoded
from asr.support.files import writing
from asr.support.progress import with_progress
from asr.tasks.task import Task, Wanted
from asr.text.counts import ErrorCounts
from asr.text.scripts import join_texts

_ADVICE = "Set TMPDIR to a folder that you can write to."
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


class Spool(contextlib.AbstractContextManager["Spool"]):
    """This rank's share. The file has no name, so nothing else can write what is unpickled."""

    def __init__(self) -> None:
        self.utterances: list[SpooledUtterance] = []
        self._folder = Path(tempfile.gettempdir())
        with writing(self._folder, advice=_ADVICE):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def fill(self, task: Task, scorer: Scorer, split: str) -> None:
        title = f"Running {split}"
        scorer.decode(task, scorer.plan(split), self._add, title, wanted=Wanted(scores=True))

    def _add(self, example: Example, decoded: Decoded) -> None:
        offsets = []
        for passage in decoded:
            offsets.append(self._file.tell())
            with writing(self._folder, _ADVICE, _ADVICE):
                pickle.dump(passage.hypothesis, self._file)
                self._file.flush()
        self.utterances.append(SpooledUtterance(example.id, example.reference, offsets))

    def passages(self) -> Iterator[tuple[Hypothesis, str]]:
        """The scores of all utterances' passages in order, each with its utterance's id."""
        for utterance in self.utterances:
            for offset in utterance.offsets:
                self._file.seek(offset)
                yield pickle.load(self._file), utterance.id

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # A full disk has been reported.
            self._file.close()


class Tuning(NamedTuple):
    split: str
    rate: str  # "wer", or "cer" where the text has no words.
    searched: list[str]  # The weights that matter to this search.
    trials: list[dict[str, float]]  # Those weights, with `wer` and `cer`. The best comes first.
    chosen: int  # The first trial, or that of the given weights if it beats them only by chance.

    @property
    def best(self) -> dict[str, float]:
        return {name: self.trials[self.chosen][name] for name in self.searched}

    def stored(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **self._asdict()}

    def __str__(self) -> str:
        flags = " ".join(f"--{name} {value:g}" for name, value in self.best.items())
        if self.chosen:
            return (
                f"Of {len(self.trials)} trials on {self.split}, the lowest {self.rate.upper()} is "
                f"{self.trials[0][self.rate]:.3f}. That is within chance of the "
                f"{self.trials[self.chosen][self.rate]:.3f} of {flags}, so these stay."
            )
        return (
            f"Of {len(self.trials)} trials on {self.split}, {flags} gives the lowest "
            f"{self.rate.upper()}, {self.trials[0][self.rate]:.3f}."
        )


def tune(beam: BeamSearch, task: Task, scorer: Scorer, split: str) -> Tuning:
    group, rates = scorer.group, ["wer", "cer"] if beam.segmented else ["cer", "wer"]
    start = Weights.of(beam.config)
    trials: dict[Weights, dict[str, float]] = {}
    progress = with_progress(itertools.count(), "Trying weights", None, shown=group.rank == 0)

    def ranking(weights: Weights) -> tuple[float, ...]:
        if weights not in trials:
            next(progress)
            counts = _errors(beam.with_settings(**weights._asdict()), spool, scorer).summary()
            trials[weights] = {rate: counts[rate] for rate in rates}
        # Many tie on a small split, and the one nearest the start is then the safest.
        return *trials[weights].values(), *(abs(new - old) for new, old in zip(weights, start))

    with Spool() as spool:
        spool.fill(task, scorer, split)
        has_hotwords = sum(group.all_gather(_hotwords_said(beam, spool))) >= _FEWEST_HOTWORDS
        steps = _fine_steps(beam, has_hotwords)
        moved = {"lm_weight", *(name for step in steps for name in step)}
        searched = [name for name in Weights._fields if name in moved]
        usual = start._replace(**{name: getattr(DecodeConfig(), name) for name in searched})
        rough = _raise_lm_weight(ranking, usual) if beam.vocabulary.lm else start
        _descend(ranking, min(start, _descend(ranking, rough, _WORD_STEPS), key=ranking), steps)
        ranked = sorted(trials, key=ranking)
        best = beam.with_settings(**ranked[0]._asdict())
        # Doing without the model needs no proof.
        needs_proof = ranked[0] != start and best.needs_lm == beam.needs_lm
        stays = needs_proof and not _beats(best, beam, spool, scorer)
    progress.close()

    rows = [
        {name: getattr(weights, name) for name in searched} | trials[weights] for weights in ranked
    ]
    return Tuning(split, rates[0], searched, rows, ranked.index(start) if stays else 0)


def _beats(beam: BeamSearch, other: BeamSearch, spool: Spool, scorer: Scorer) -> bool:
    """By more than the standard error of their difference, paired by utterance.

    The best of dozens of trials is partly the luckiest, and its luck does not carry over.
    """
    units, gain, squares = str.split if beam.segmented else list, 0, 0
    for reference, *texts in _searched([other, beam], spool, scorer):
        before, after = (Levenshtein.distance(units(reference), units(text)) for text in texts)
        gain, squares = gain + before - after, squares + (before - after) ** 2
    gain, squares = map(sum, zip(*scorer.group.all_gather((gain, squares))))
    return gain > math.sqrt(squares)


def _errors(beam: BeamSearch, spool: Spool, scorer: Scorer) -> ErrorCounts:
    counts = ErrorCounts()
    for reference, text in _searched([beam], spool, scorer):
        counts.add_transcript(reference, text)
    return sum(scorer.group.all_gather(counts), ErrorCounts())


def _searched(beams: list[BeamSearch], spool: Spool, scorer: Scorer) -> Iterator[list[str]]:
    """Each of this rank's references, and then what each beam finds for it."""
    results = [_best_texts(beam, spool) for beam in beams]
    for _, reference, offsets in spool.utterances:
        texts = (itertools.islice(result, len(offsets)) for result in results)
        yield [reference, *map(join_texts, texts)]
        scorer.group.arrive()
    stop = scorer.group.stop
    stop.raise_if_agreed(scorer.group.start_sum(stop.votes())())


def _best_texts(beam: BeamSearch, spool: Spool) -> Iterator[str]:
    passages = spool.passages()
    while batch := list(itertools.islice(passages, _PASSAGES_AT_ONCE)):
        yield from beam.best_texts(*zip(*batch))


def _hotwords_said(beam: BeamSearch, spool: Spool) -> int:
    gap, lists = " " if beam.segmented else "", beam.hotwords
    return sum(
        f"{gap}{phrase}{gap}" in f" {reference} "
        for name, reference, _ in spool.utterances
        for phrase in lists.get(name, lists.get(None, []))
    )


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
    """A heavier language model taxes each word, and wants a higher word score.

    So this raises the weight step by step, and at each step looks for the word score from where it
    last was. The first step is no model at all.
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
    while (better := min([weights, *_nearby(weights, steps)], key=ranking)) != weights:
        weights = better
    return weights


def _nearby(weights: Weights, steps: Iterable[Step]) -> Iterator[Weights]:
    for step in steps:
        moved = weights._replace(**{k: round(getattr(weights, k) + v, 3) for k, v in step.items()})
        if min(moved.lm_weight, moved.spelling_weight, moved.hotword_score) >= 0:
            yield moved
