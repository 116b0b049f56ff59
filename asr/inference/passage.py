"""A stretch of a recording as the model has decoded it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from asr.decoding.decoder import Hypothesis, Labels, UtteranceScores
from asr.support.runs import run_starts
from asr.text import WORDSEP
from asr.text.scripts import is_spaceless


@dataclass(frozen=True)
class Passage:
    """Consecutive frames of emissions. No word reaches from one passage into the next."""

    first_frame: int  # Counted from the start of the recording.
    frame_seconds: float
    end_seconds: float  # Where the audio ends that these frames come from.
    path: ndarray  # [frames]: the class of each.
    log_probabilities: ndarray  # [frames]: of those classes.
    scores: UtteranceScores | None = None  # Of all classes, if they were asked for.
    nbest: Sequence[tuple[str, float]] = ()  # Texts and scores, after a beam search.

    def __len__(self) -> int:
        return len(self.path)

    @property
    def times(self) -> ndarray:
        """[frames, 2]: each frame's start and end in seconds."""
        frames = self.first_frame + np.arange(len(self) + 1)
        edges = (frames * self.frame_seconds).clip(max=self.end_seconds)
        return np.column_stack([edges[:-1], edges[1:]])

    def between(self, first: int, last: int) -> "Passage":
        """The part from frame `first` of the recording to just before `last`. It may be empty."""
        frames = slice(max(first - self.first_frame, 0), max(last - self.first_frame, 0))
        return replace(
            self,
            first_frame=self.first_frame + frames.start,
            path=self.path[frames],
            log_probabilities=self.log_probabilities[frames],
            scores=self.scores and self.scores._replace(frames=self.scores.frames[frames]),
        )

    def searched(self, hypotheses: list[Hypothesis]) -> "Passage":
        """This passage with a beam search's best path in place of the model's own."""
        assert self.scores
        path = np.array(hypotheses[0].path)
        on_path = self.scores.log_probabilities()[np.arange(len(path)), path]
        nbest = [(hypothesis.text, hypothesis.score) for hypothesis in hypotheses]
        return replace(self, path=path, log_probabilities=on_path, nbest=nbest)


class WordFinder:
    """Finds the frames of a passage's words with array operations, without spelling the words."""

    def __init__(self, labels: Labels) -> None:
        num_classes = labels.num_replabels + len(labels.tokens) + (labels.silent is not None)
        written = [labels.write(label, "?")[0] for label in range(num_classes)]
        self._has_letters = np.array([bool(text.strip(WORDSEP)) for text in written])
        self._breaks_before = np.array([_is_break(text[:1]) for text in written])
        self._breaks_after = np.array([_is_break(text[-1:]) for text in written])

    def __call__(self, passage: Passage) -> tuple[ndarray, ndarray]:
        """Each word's first frame and last + 1 in the passage, [words, 2], and its confidence.

        The confidence is the probability of the word's least certain token.
        """
        starts = run_starts(passage.path)
        classes, ends = passage.path[starts], np.r_[starts, len(passage)][1:]
        tokens = np.flatnonzero(self._has_letters[classes])
        breaks = np.cumsum(self._breaks_before[classes] | np.roll(self._breaks_after[classes], 1))
        firsts = run_starts(breaks[tokens])
        lasts = np.r_[firsts, len(tokens)][1:] - 1
        bests = np.maximum.reduceat(passage.log_probabilities, starts)[tokens]
        spans = np.column_stack([starts[tokens[firsts]], ends[tokens[lasts]]])
        return spans, np.exp(np.minimum.reduceat(bests, firsts))


def _is_break(character: str) -> bool:
    return character == WORDSEP or is_spaceless(character)
