"""Count errors and losses on a thread of their own, so that the step never waits for them."""

import collections
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy import ndarray
from torch import Tensor

from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.distributed.device import HostCopy, make_current
from asr.tasks.task import Loss, Output, Task
from asr.text.counts import ErrorCounts
from asr.text.transcripts import Language

# How far the host may run ahead of the scoring, in batches.
_MAX_BACKLOG = 256


class ScoredUtterance(NamedTuple):
    position: int  # The utterance's index in its split.
    id: str
    reference: str
    hypothesis: str
    nbest: Sequence[tuple[str, float]] = ()  # Texts and scores, after a beam search.
    evidence: ndarray | None = None  # For the confidence of each word, if that is measured.
    language: Language | None = None

    def as_row(self) -> dict[str, Any]:
        row = {"id": self.id, "reference": self.reference, "hypothesis": self.hypothesis}
        return row | (self.language.as_row() if self.language else {})


@dataclass
class Tally:
    """The errors, omissions and transcripts of some batches, on one rank or summed over all."""

    counts: ErrorCounts = field(default_factory=ErrorCounts)
    too_long: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    skipped: dict[int, list[str]] = field(default_factory=dict)  # Updates and their utterances.
    transcripts: list[ScoredUtterance] = field(default_factory=list)

    def add_transcript(self, utterance: ScoredUtterance) -> None:
        self.counts.add_transcript(utterance.reference, utterance.hypothesis)
        self.transcripts.append(utterance)

    def add_unreadable(self, example: Example) -> None:
        self.counts.unreadable += 1
        self.unreadable.append(example.error or example.id)

    def __add__(self, other: "Tally") -> "Tally":
        updates = sorted({*self.skipped, *other.skipped})
        return Tally(
            self.counts + other.counts,
            self.too_long + other.too_long,
            self.unreadable + other.unreadable,
            {u: self.skipped.get(u, []) + other.skipped.get(u, []) for u in updates},
            self.transcripts + other.transcripts,
        )


def copy_for_meter(output: Output) -> HostCopy:
    terms = output.terms if len(output.terms) > 1 else {}  # A single term is the loss itself.
    decoded = dict(zip(["labels", "counts"], output.decoded or ()))
    return HostCopy(losses=output.losses, **decoded, **terms)


class Meter:
    """A meter scores the best paths and the losses of the training passes."""

    def __init__(self, task: Task, to_words: Callable[[list[int]], str]) -> None:
        self._task, self._to_words = task, to_words
        self._thread = ThreadPoolExecutor(1, "meter", make_current, (task.device,))
        self._backlog: collections.deque[Future[None]] = collections.deque()
        self._tally = Tally()
        self._utterances: list[str] = []  # The ids in the update that is being scored.
        self.recent_loss = math.nan
        self._skipped_in_a_row = self.most_skipped_in_a_row = 0

    def add(self, batch: Batch, copy: HostCopy) -> None:
        self._submit(self._score, batch, copy)

    def end_update(self, update: int, skipped: Tensor) -> None:
        self._submit(self._note_update, update, HostCopy(skipped=skipped))

    def take(self) -> Tally:
        """Wait for the scoring, and return the tally since the last call."""
        while self._backlog:
            self._backlog.popleft().result()
        tally, self._tally = self._tally, Tally()
        return tally

    def _submit(self, function: Callable[..., None], *arguments: object) -> None:
        self._backlog.append(self._thread.submit(function, *arguments))
        while self._backlog and (self._backlog[0].done() or len(self._backlog) > _MAX_BACKLOG):
            self._backlog.popleft().result()

    def _score(self, batch: Batch, copy: HostCopy) -> None:
        terms, tally, counts = copy.get(), self._tally, self._tally.counts
        losses, weights = terms.pop("losses"), batch.packed.weights
        labels, num_labels = terms.pop("labels", None), terms.pop("counts", None)
        for row, identifier in enumerate(batch.ids):
            if labels is None or num_labels is None:
                counts.utterances, counts.undecoded = counts.utterances + 1, counts.undecoded + 1
            else:
                tokens = self._task.tokens_of(labels[row, : num_labels[row]].tolist())
                counts.add_transcript(batch.references[row], self._to_words(tokens))
            counts.utterances += batch.num_utterances[row] - 1
            loss = float(losses[row]) / (weights[row] or 1)
            if not weights[row]:
                counts.too_long += batch.num_utterances[row]
                tally.too_long.append(identifier)
            elif math.isfinite(loss):
                parts = {name: float(term[row]) for name, term in terms.items()}
                counts.add_loss(*self._task.reported(Loss(float(losses[row]), parts, weights[row])))
                before = loss if math.isnan(self.recent_loss) else self.recent_loss
                self.recent_loss = 0.98 * before + 0.02 * loss
            is_cause = weights[row] and not math.isfinite(loss)
            self._utterances.append(f"{identifier} (loss {loss})" if is_cause else identifier)
        for example in batch.failed:
            tally.add_unreadable(example)

    def _note_update(self, update: int, copy: HostCopy) -> None:
        was_skipped = bool(copy.get()["skipped"])
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if was_skipped else 0
        self.most_skipped_in_a_row = max(self.most_skipped_in_a_row, self._skipped_in_a_row)
        if was_skipped:
            self._tally.skipped[update] = self._utterances
        self._utterances = []
