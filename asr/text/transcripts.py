"""A transcript with its words' times."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self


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
    """The text itself, with `words`, and after a beam search of one window its `nbest`.

    In a script without spaces each of `words` is a character with its marks. `spaced` says for each
    whether a space comes before it.
    """

    words: list[Word]
    nbest: list[tuple[str, float]]
    spaced: list[bool]

    def __new__(
        cls,
        words: Iterable[Word],
        nbest: Iterable[tuple[str, float]] = (),
        spaced: Iterable[bool] | None = None,
    ) -> Self:
        words = list(words)
        spaced = [True] * len(words) if spaced is None else list(spaced)
        transcript = super().__new__(cls, join_words(words, spaced))
        transcript.words, transcript.nbest, transcript.spaced = words, list(nbest), spaced
        return transcript

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.words, self.nbest, self.spaced

    @property
    def text(self) -> str:
        return str(self)


def join_words(words: Iterable[Word], spaced: Iterable[bool]) -> str:
    parts = (f" {word.word}" if has_space else word.word for word, has_space in zip(words, spaced))
    return "".join(parts).lstrip(" ")
