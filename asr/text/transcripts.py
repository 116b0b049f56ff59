"""Represent a transcript together with the times of its words."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self


class Word(NamedTuple):
    word: str
    start: float  # Seconds.
    end: float
    confidence: float  # From 0 to 1.

    def after(self, before: "Word") -> "Word":
        """Return this word, moved just enough not to overlap `before`, and at least 1 ms long."""
        start = max(self.start, before.end)
        return self._replace(start=start, end=max(self.end, round(start + 0.001, 3)))


class Language(NamedTuple):
    """The language in which a model was told to write."""

    code: str
    source: Literal["set", "given", "detected"]  # For the run, for this audio, or by the model.

    def as_row(self) -> dict[str, str]:
        return {"language": self.code, "language_source": self.source}


class Transcript(str):
    """A transcript is a string with `words`, and with `nbest` after a one-window beam search.

    In a script without spaces each of `words` is a character with its marks. `spaced` says for each
    whether a space comes before it.
    """

    words: list[Word]
    nbest: list[tuple[str, float]]
    spaced: list[bool]
    language: Language | None = None  # The commonest, if the model names one, as Whisper does.
    languages: Sequence[Language] = ()  # Each word's.
    sentence_ends: Sequence[bool] = ()  # For each word, if a known text has told them.
    seconds: float = 0.0  # The length of the recording.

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


class LiveTranscript(Transcript):
    """Hold a stream's text so far: final `utterances`, and a `partial` one that may still change.

    The first `num_final` of `words` never change. They may reach into `partial`.

    Each transcript copies from the previous one, so a chunk takes no more work in a long stream.
    """

    utterances: list[Transcript]
    partial: Transcript
    num_final: int

    @classmethod
    def empty(cls) -> "LiveTranscript":
        return _live("", [], [], [], Transcript([]), 0)

    def with_final(self, utterance: Transcript) -> "LiveTranscript":
        num_final = len(self.words) + len(utterance.words)
        utterances = [*self.utterances, utterance]
        return _live(*self._joined(utterance), utterances, Transcript([]), num_final)

    def with_partial(self, utterance: Transcript, num_agreed: int = 0) -> "LiveTranscript":
        num_final = len(self.words) + num_agreed
        return _live(*self._joined(utterance), self.utterances.copy(), utterance, num_final)

    def _joined(self, utterance: Transcript) -> tuple[str, list[Word], list[bool]]:
        gap = " " if self and utterance and utterance.spaced[0] else ""
        return self + gap + utterance, self.words + utterance.words, self.spaced + utterance.spaced

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self.utterances, self.partial, self.num_final
        return _live, (self.text, self.words, self.spaced, *parts)


def _live(
    text: str,
    words: list[Word],
    spaced: list[bool],
    utterances: list[Transcript],
    partial: Transcript,
    num_final: int,
) -> LiveTranscript:
    transcript = str.__new__(LiveTranscript, text)
    transcript.words, transcript.spaced, transcript.nbest = words, spaced, []
    transcript.utterances, transcript.partial, transcript.num_final = utterances, partial, num_final
    return transcript


def most_common(languages: Sequence[Language]) -> Language | None:
    return statistics.mode(languages) if languages else None


def join_words(words: Iterable[Word], spaced: Iterable[bool]) -> str:
    parts = (f" {word.word}" if has_space else word.word for word, has_space in zip(words, spaced))
    return "".join(parts).lstrip(" ")
