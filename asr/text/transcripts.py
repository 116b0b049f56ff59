"""A transcript with its words' times."""

from collections.abc import Iterable
from typing import NamedTuple, Self


class Word(NamedTuple):
    word: str
    start: float  # Seconds.
    end: float
    confidence: float  # From 0 to 1.

    def after(self, before: "Word") -> "Word":
        """This word, moved just enough not to overlap the one before, and never of no length."""
        start = max(self.start, before.end)
        return self._replace(start=start, end=max(self.end, round(start + 0.001, 3)))


class Transcript(str):
    """The text itself, with `words`, and after a beam search of one window its `nbest`."""

    words: list[Word]
    nbest: list[tuple[str, float]]

    def __new__(cls, words: Iterable[Word], nbest: Iterable[tuple[str, float]] = ()) -> Self:
        words = list(words)
        transcript = super().__new__(cls, " ".join(each.word for each in words))
        transcript.words, transcript.nbest = words, list(nbest)
        return transcript

    def __getnewargs__(self) -> tuple[list[Word]]:  # type: ignore[override]
        return (self.words,)

    @property
    def text(self) -> str:
        return str(self)
