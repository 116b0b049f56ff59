"""Decode a batch with a transducer, taking the best class at each step.

The outer loop is over labels (Bataev et al., 2024): each utterance first skips its blanks, so that
the predictor runs once for each label of the longest hypothesis, on all that have one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr.decoding.hypothesis import Hypothesis
from asr.models.transducer import TransducerHead

# RNN-T moves by one frame at each blank, so the joiner looks this far ahead in one call.
_FRAMES_AHEAD = 6


class Emission(NamedTuple):
    token: int
    frame: int
    duration: int  # In frames. It is always 0 for RNN-T.
    log_probability: float


@dataclass
class _Row:
    number: int
    frame: int = 0  # The next frame to look at. TDT may have jumped past those that were fed.
    num_fed: int = 0
    at_frame: int = 0  # The labels that were written at that frame.
    emissions: list[Emission] = field(default_factory=list)


class GreedySearch:
    """However the frames of its utterances are cut into chunks, the result is the same."""

    def __init__(self, head: TransducerHead, batch: int) -> None:
        self._head, self._rows = head, [_Row(number) for number in range(batch)]
        self._predictions, self._states = head.start(batch)

    def feed(self, frames: Tensor, lengths: Sequence[int]) -> None:
        """Take the next encoder states [batch, frames, width] of each utterance."""
        offsets = [row.num_fed for row in self._rows]
        for row, length in zip(self._rows, lengths, strict=True):
            row.num_fed += length
        rows = self._rows
        while rows := self._write_next_labels(rows, frames, offsets):
            pairs = [(row.number, row.emissions[-1].token) for row in rows]
            numbers, labels = torch.tensor(pairs, device=frames.device).T
            stepped = self._head.predictor.step(labels, self._states[numbers])
            self._predictions[numbers], self._states[numbers] = stepped

    def emissions(self, row: int) -> list[Emission]:
        return self._rows[row].emissions

    def _write_next_labels(
        self, rows: list[_Row], frames: Tensor, offsets: list[int]
    ) -> list[_Row]:
        """Move each row past its blanks and its next label. Return those that had such a label."""
        head, written = self._head, []
        ahead = torch.arange(1 if head.num_durations else _FRAMES_AHEAD, device=frames.device)
        ahead = ahead[: frames.shape[1]]
        while rows := [row for row in rows if row.frame < row.num_fed]:
            pairs = [(row.number, row.frame - offsets[row.number]) for row in rows]
            numbers, firsts = torch.tensor(pairs, device=frames.device).T[..., None]
            seen = frames[numbers, (firsts + ahead).clamp(max=frames.shape[1] - 1)]
            logits, of_durations = head.join(seen, self._predictions[numbers])
            best, labels = logits.max(2)
            durations = of_durations.argmax(2) if head.num_durations else torch.zeros_like(labels)
            choices = torch.stack([labels, durations, best - logits.logsumexp(2)], 2).tolist()
            wrote = list(map(self._follow, rows, choices))
            written += [row for row, has_written in zip(rows, wrote) if has_written]
            rows = [row for row, has_written in zip(rows, wrote) if not has_written]
        return written

    def _follow(self, row: _Row, choices: list[list[float]]) -> bool:
        """Follow the best class and duration of each frame ahead, and stop after a label."""
        for label, duration, score in choices[: row.num_fed - row.frame]:
            is_label = label != self._head.blank
            if is_label:
                row.emissions.append(Emission(int(label), row.frame, int(duration), score))
                row.at_frame += 1
            if duration or not is_label or row.at_frame == self._head.max_symbols:
                row.frame, row.at_frame = row.frame + max(int(duration), 1), 0
            if is_label:
                return True
        return False


def as_hypothesis(
    emissions: Sequence[Emission], num_frames: int, tokens: Sequence[str]
) -> Hypothesis:
    table = np.array(emissions, np.float64).reshape(-1, len(Emission._fields))
    labels, starts, durations = table[:, :3].astype(int).T
    ends = (starts + durations.clip(min=1)).clip(max=num_frames)
    scores = table[:, 3].astype(np.float32)
    return Hypothesis(labels, starts, ends, scores).with_marks_attached(tokens)
