"""Measure how much worse a transcript fits its audio than the model's own hypothesis does."""

import bisect
import itertools
import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from asr.alignment.aligner import Aligner
from asr.alignment.emissions import RecordingEmissions
from asr.data.batching.examples import Example
from asr.decoding.hypothesis import Passage
from asr.decoding.words import WordTimer
from asr.inference.route import Decoded
from asr.tasks.rnnt import TransducerTask
from asr.tasks.seq2seq import Seq2SeqTask
from asr.tasks.task import Task, Wanted
from asr.text.mistakes import align
from asr.text.normalised import normaliser_for
from asr.text.scripts import join_texts, units_of

_UNHEARD_TOKEN = 10.0  # In nats. It is the regret of a token for which there is no audio at all.


class FrameJudge:
    """Called with an utterance, it returns the regret in nats, and the hypothesis."""

    wanted = Wanted(scores=True, emissions=True)

    def __init__(self, task: Task) -> None:
        self._aligner, self._timer = Aligner.of(task), WordTimer(task.tokenizer.tokens)

    def __call__(self, example: Example, decoded: Decoded) -> tuple[float, str]:
        aligner, passages = self._aligner, []

        def kept_without_frames() -> Iterator[Passage]:
            for passage in decoded:
                hypothesis = replace(passage.hypothesis, frames=None)
                passages.append(replace(passage, hypothesis=hypothesis))
                yield passage

        with tempfile.TemporaryFile() as file:
            emissions = RecordingEmissions(kept_without_frames(), aligner.labels, file)
            if (whole := decoded.whole) and whole.loss:
                regret = aligner.loss_regret(example.target, whole.passage.hypothesis)
            else:
                regret = aligner.aligned_regret(example.reference, emissions)
        return regret, self._timer.transcript(passages).text


class LossJudge:
    """A long recording's text is shared among its passages, by matching its words with theirs."""

    wanted = Wanted(search=True)

    def __init__(self, task: TransducerTask | Seq2SeqTask) -> None:
        self._task, self._timer = task, WordTimer(task.tokenizer.tokens)

    def __call__(self, example: Example, decoded: Decoded) -> tuple[float, str]:
        passages, encode = list(decoded), self._task.tokenizer.encode
        if (whole := decoded.whole) and whole.loss:
            regret = self._regret(example.target, whole.passage) if whole.loss.weight else math.inf
        elif passages:
            heard = [self._timer.transcript([passage]).text for passage in passages]
            targets = map(encode, _shared_out(example.reference, heard))
            regret = sum(map(self._regret, targets, passages))
        else:
            regret = _UNHEARD_TOKEN * len(example.target)
        return regret, self._timer.transcript(passages).text

    def _regret(self, target: Tensor, passage: Passage) -> float:
        task, best = self._task, passage.hypothesis
        if not task.weight(target, len(passage)):
            return _UNHEARD_TOKEN * len(target)
        given, own = task.losses_given(passage, [target, torch.from_numpy(best.tokens)])
        return max(given - own, 0)


def judge_for(task: Task) -> FrameJudge | LossJudge:
    return LossJudge(task) if isinstance(task, TransducerTask | Seq2SeqTask) else FrameJudge(task)


def _shared_out(reference: str, heard: list[str]) -> list[str]:
    """Cut a text into one part for each of these hypotheses."""
    plain, words = normaliser_for(None).apply, units_of(reference)
    ends = list(itertools.accumulate(len(units_of(text)) for text in heard))

    def comparable(text: str) -> str:
        return " ".join(plain(word).replace(" ", "") or word for word in units_of(text))

    parts: list[list[str]] = [[] for _ in heard]
    remaining, num_heard = iter(words), 0
    for said, found in align(comparable(reference), comparable(" ".join(heard)), str.split):
        num_heard += found is not None
        if said is not None:
            parts[bisect.bisect_left(ends, num_heard)].append(next(remaining))
    return list(map(join_texts, parts))
