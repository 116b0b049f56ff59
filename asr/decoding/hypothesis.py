"""Represent a decoder's output: tokens with their frames and scores, placed in a recording."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from asr.text.normalise import WORDSEP, is_punctuation
from asr.text.transcripts import Language


class UtteranceScores(NamedTuple):
    """Holds one utterance's `PathScores` on the host."""

    frames: ndarray
    transitions: ndarray | None

    def log_probabilities(self) -> ndarray:
        return torch.from_numpy(self.frames).log_softmax(-1).numpy()


class Frames(NamedTuple):
    """A `FrameTask` adds these arrays to a hypothesis when alignment or a beam needs them."""

    path: ndarray  # [frames]: the class of each frame.
    scores: UtteranceScores
    emissions: ndarray | None = None


class Writing(NamedTuple):
    """An attention decoder adds these facts, which hold for its whole window, to a hypothesis."""

    language: Language
    no_speech: float  # The probability that the model gives to the window's having no speech.
    is_unheard: bool  # True if its attention shows that the text does not come from the audio.
    is_cut_short: bool  # True if it began to loop, or ran out of tokens.
    states: ndarray | None = None  # [frames, width], with those of the padding.


@dataclass(frozen=True)
class Hypothesis:
    """Holds the tokens that a decoder found in one utterance, in order. Each array is [tokens]."""

    tokens: ndarray  # Indices into the tokeniser's tokens.
    starts: ndarray  # Each token's first frame. These never decrease.
    ends: ndarray  # The frame after each token's last.
    log_probabilities: ndarray
    # [frames]: the log probability of the decoder's choice at each frame, if it makes one.
    frame_log_probabilities: ndarray | None = None
    frames: Frames | None = None
    nbest: Sequence[tuple[str, float]] = ()  # Texts and scores, after a beam search.
    states: ndarray | None = None  # [frames, width]: a transducer's, for its beam search.
    writing: Writing | None = None

    def with_marks_attached(self, tokens: Sequence[str]) -> "Hypothesis":
        """Give a mark the frames of the token before it, as it may come long after its word."""
        starts, ends = self.starts.copy(), self.ends.copy()
        written = [tokens[token] for token in self.tokens.tolist()]
        for index, (before, text) in enumerate(itertools.pairwise(written), 1):
            if not before.endswith(WORDSEP) and all(map(is_punctuation, text)):
                starts[index], ends[index] = starts[index - 1], ends[index - 1]
        return replace(self, starts=starts, ends=ends)

    def between(self, first: int, last: int) -> "Hypothesis":
        """Keep the tokens that start in these frames, and count frames from `first`."""
        kept, span = slice(*self.starts.searchsorted([first, last])), slice(first, last)
        by_frame, frames = self.frame_log_probabilities, self.frames
        if frames:
            scores = frames.scores._replace(frames=frames.scores.frames[span])
            frames = Frames(frames.path[span], scores)
        return Hypothesis(
            self.tokens[kept],
            self.starts[kept] - first,
            self.ends[kept].clip(max=last) - first,
            self.log_probabilities[kept],
            None if by_frame is None else by_frame[span],
            frames,
            self.nbest,
            None if self.states is None else self.states[span],
            self.writing,
        )


@dataclass(frozen=True)
class Passage:
    """Holds the hypothesis for consecutive frames of a recording. No word spans two passages."""

    hypothesis: Hypothesis
    first_frame: int  # Counted from the start of the recording.
    num_frames: int
    frame_seconds: float
    end_seconds: float  # Where the audio of these frames ends.

    def __len__(self) -> int:
        return self.num_frames

    @property
    def times(self) -> ndarray:
        """Each frame's start and end in seconds, as [frames, 2]."""
        frames = self.first_frame + np.arange(len(self) + 1)
        edges = (frames * self.frame_seconds).clip(max=self.end_seconds)
        return np.column_stack([edges[:-1], edges[1:]])

    def between(self, first: int, last: int) -> "Passage":
        """Return the part from frame `first` of the recording up to `last`. It may be empty."""
        start = max(first - self.first_frame, 0)
        end = max(min(last - self.first_frame, len(self)), start)
        return replace(
            self,
            hypothesis=self.hypothesis.between(start, end),
            first_frame=self.first_frame + start,
            num_frames=end - start,
        )


def seconds_at(start: float, end: float, times: ndarray) -> tuple[float, float]:
    """Convert a span of frames, which need not be whole, to seconds by a passage's `times`."""
    first, last = math.floor(start), math.ceil(end) - 1
    (opens, closes), (last_opens, last_closes) = times[first].tolist(), times[last].tolist()
    begins = opens + (start - first) * (closes - opens)
    return round(begins, 3), round(last_opens + (end - last) * (last_closes - last_opens), 3)
