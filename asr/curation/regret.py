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
from asr.text.normalised import differ_in_style, normaliser_for
from asr.text.preprocessor import Tokenizer
from asr.text.scripts import TAG, join_texts, units_of

_UNHEARD_TOKEN = 10.0  # In nats. It is the regret of a token for which there is no audio at all.


class FrameJudge:
    """Called with an utterance, it returns the regret in nats, and the hypothesis."""

    wanted = Wanted(scores=True, emissions=True)

    def __init__(self, task: Task) -> None:
        self._aligner, self._timer = Aligner.of(task), WordTimer(task.tokenizer.tokens)
        self._tokenizer = task.tokenizer

    def __call__(self, example: Example, decoded: Decoded) -> tuple[float, str]:
        aligner, passages = self._aligner, []

        def kept_without_frames() -> Iterator[Passage]:
            for passage in decoded:
                hypothesis = replace(passage.hypothesis, frames=None)
                passages.append(replace(passage, hypothesis=hypothesis))
                yield passage

        with tempfile.TemporaryFile() as file:
            emissions = RecordingEmissions(kept_without_frames(), aligner.labels, file)
            text = self._timer.transcript(passages).text
            example = _in_style_of(text, example, self._tokenizer)
            if (whole := decoded.whole) and whole.loss:
                regret = aligner.loss_regret(example.target, whole.passage.hypothesis)
            else:
                regret = aligner.aligned_regret(example.reference, emissions)
        return regret, text


class LossJudge:
    """A long recording's text is shared among its passages, by matching its words with theirs."""

    wanted = Wanted(search=True)

    def __init__(self, task: TransducerTask | Seq2SeqTask) -> None:
        self._task, self._timer = task, WordTimer(task.tokenizer.tokens)

    def __call__(self, example: Example, decoded: Decoded) -> tuple[float, str]:
        passages, encode = list(decoded), self._task.tokenizer.encode
        text = self._timer.transcript(passages).text
        example = _in_style_of(text, example, self._task.tokenizer)
        if (whole := decoded.whole) and whole.loss:
            fits = self._task.weight(example.target, len(whole.passage))
            regret = self._regret(example.target, whole.passage) if fits else math.inf
        elif passages:
            heard = [self._timer.transcript([passage]).text for passage in passages]
            targets = map(encode, _shared_out(example.reference, heard))
            regret = sum(map(self._regret, targets, passages))
        else:
            regret = _UNHEARD_TOKEN * len(example.target)
        return regret, text

    def _regret(self, target: Tensor, passage: Passage) -> float:
        task, best = self._task, passage.hypothesis
        if not task.weight(target, len(passage)):
            return _UNHEARD_TOKEN * len(target)
        given, own = task.losses_given(passage, [target, torch.from_numpy(best.tokens)])
        return max(given - own, 0)


def judge_for(task: Task) -> FrameJudge | LossJudge:
    return LossJudge(task) if isinstance(task, TransducerTask | Seq2SeqTask) else FrameJudge(task)


def _in_style_of(hypothesis: str, example: Example, tokenizer: Tokenizer) -> Example:
    """Give a reference the hypothesis's case and punctuation, if only one of the two has them.

    A published model would otherwise doubt every word of a corpus that is in capitals.
    """
    if not differ_in_style([example.reference], [hypothesis]):
        return example
    words, heard = [], iter(units_of(hypothesis))
    for said, found in align(_comparable(example.reference), _comparable(hypothesis)):
        written = next(heard) if found else ""
        if said:
            is_upper = hypothesis.isupper() and not TAG.fullmatch(said)
            words.append(written if said == found else said.upper() if is_upper else said)
    text = join_texts(words)
    return replace(example, reference=text, target=tokenizer.encode(text))


def _comparable(text: str) -> str:
    """Remove each word's case and punctuation, and keep the number of words."""
    plain = normaliser_for(None).apply
    return " ".join(plain(word).replace(" ", "") or word for word in units_of(text))


def _shared_out(reference: str, heard: list[str]) -> list[str]:
    """Cut a text into one part for each of these hypotheses."""
    ends = list(itertools.accumulate(len(units_of(text)) for text in heard))
    parts: list[list[str]] = [[] for _ in heard]
    remaining, num_heard = iter(units_of(reference)), 0
    for said, found in align(_comparable(reference), _comparable(" ".join(heard))):
        num_heard += found is not None
        if said is not None:
            parts[bisect.bisect_left(ends, num_heard)].append(next(remaining))
    return list(map(join_texts, parts))
