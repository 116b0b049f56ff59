"""Find where the utterances of a stream end, from the model's own blanks."""

from collections.abc import Iterator, Sequence

from asr.decoding.decoder import Labels
from asr.text import WORDSEP

_LONGEST_SECONDS = 20  # An utterance then ends before its next word, or at twice this anyhow.


class Endpoints:
    """An utterance ends after `pause_seconds` without a new letter, whether it has any or not."""

    def __init__(self, labels: Labels, frame_seconds: float, pause_seconds: float) -> None:
        self._labels = labels
        self._pause = max(round(pause_seconds / frame_seconds), 1)
        self._longest = round(_LONGEST_SECONDS / frame_seconds)
        self._length = self._quiet = 0  # In frames.
        self._last: int | None = None

    def within(self, best_classes: Sequence[int]) -> Iterator[int]:
        """The places among these next frames at which the next utterance starts."""
        for place, label in enumerate(best_classes):
            is_new, self._last = label != self._last, label
            written = self._labels.write(label, "?")[0]
            starts_word = is_new and written.startswith(WORDSEP)
            may_end = starts_word or (is_new and self._length >= 2 * self._longest)
            if may_end and self._length >= self._longest:
                self._length = self._quiet = 0
                yield place
            self._length += 1
            self._quiet = 0 if is_new and written.strip(WORDSEP) else self._quiet + 1
            # A letter that is held is one letter, so no utterance ends inside it but by force.
            is_held = bool(written.strip(WORDSEP)) and self._length < 2 * self._longest
            if self._quiet >= self._pause and not is_held:
                self._length = self._quiet = 0
                yield place + 1
