"""How much of an utterance each frame of a streaming model hears."""

import random
from collections.abc import Sequence

_FEATURE_SECONDS = 0.01
_USUAL_SECONDS = 0.64


class Chunking:
    """Sizes count frames of emissions, and a chunk of 0 is full context."""

    def __init__(
        self,
        subsampling: int,
        chunk_seconds: Sequence[float],
        left_seconds: float,
        full_context_share: float,
    ) -> None:
        self.subsampling, self.frame_seconds = subsampling, subsampling * _FEATURE_SECONDS
        self.fewest, self.most = map(self.frames_in, chunk_seconds)
        self.usual = min(max(self.frames_in(_USUAL_SECONDS), self.fewest), self.most)
        self.left_frames = self.frames_in(left_seconds)
        self._full_context_share = full_context_share
        self.in_evaluation = self._in_training = 0

    def frames_in(self, seconds: float) -> int:
        return max(round(seconds / self.frame_seconds), 1)

    def draw(self, seed: int) -> None:
        """For the training passes that follow. All ranks give the same seed."""
        rng = random.Random(seed)
        is_full = rng.random() < self._full_context_share
        self._in_training = 0 if is_full else rng.randint(self.fewest, self.most)

    def context(self, training: bool) -> tuple[int, int]:
        """The frames in a chunk, and those before it."""
        return self._in_training if training else self.in_evaluation, self.left_frames
