"""Decide, frame by frame, where a stream's utterances end."""

from asr.text import WORDSEP

LONGEST_UTTERANCE_SECONDS = 20  # It then ends before its next word, or at twice this.


class Endpoints:
    """An utterance ends after `pause_seconds` without a new letter, whether it has any or not.

    Each frame goes to both methods in turn. `written` is the text of its best class, and `is_new`
    is False if that class only continues from the frame before.
    """

    def __init__(self, frame_seconds: float, pause_seconds: float) -> None:
        self._pause = max(round(pause_seconds / frame_seconds), 1)
        self._longest = round(LONGEST_UTTERANCE_SECONDS / frame_seconds)
        self._length = self._quiet = 0  # In frames.

    def ends_before(self, written: str, is_new: bool) -> bool:
        may_end = is_new and (written.startswith(WORDSEP) or self._length >= 2 * self._longest)
        return self._restart_if(may_end and self._length >= self._longest)

    def ends_after(self, written: str, is_new: bool) -> bool:
        self._length += 1
        self._quiet = 0 if is_new and written.strip(WORDSEP) else self._quiet + 1
        # A letter that is held is one letter, so no utterance ends inside it but by force.
        is_held = bool(written.strip(WORDSEP)) and self._length < 2 * self._longest
        return self._restart_if(self._quiet >= self._pause and not is_held)

    def _restart_if(self, ends: bool) -> bool:
        if ends:
            self._length = self._quiet = 0
        return ends
