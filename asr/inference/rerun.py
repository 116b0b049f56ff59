"""Recognise live speech with a model that needs whole utterances, by running it again and again.

After each chunk, the model transcribes all the audio of the open utterance. The words on which two
passes in a row agree are final (LocalAgreement: Liu, Spanakis and Niehues, 2020). Audio is let go
at a pause, or among the final words once a pass would be too long.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from rapidfuzz.distance import Levenshtein

from asr.data.audio.mixing import Mixer
from asr.data.audio.resampling import Resampler
from asr.decoding.endpoints import LONGEST_UTTERANCE_SECONDS
from asr.inference.sources import Grid
from asr.inference.stream import Stream
from asr.text.scripts import needs_space
from asr.text.sentences import FULL_STOP
from asr.text.transcripts import Language, LiveTranscript, Transcript, Word

_LONGEST_PASS_SECONDS = 12.0  # Beyond this, a pass costs more and gains nothing.
_SETTLING_SECONDS = 0.5  # A word is final no sooner than this after its end, whatever the chunk.
_CONTEXT_SECONDS = (
    2.0  # So much final speech stays before the open words, when a pass is shortened.
)
_WORDLESS_SECONDS = 4.0  # So much audio without words is kept, in case more of it reveals some.
_ANCHOR_WORDS = 3  # A pass is matched to this many of the last final words.
_EDITS_A_SECOND = (
    8.0  # In that match, a second of difference in time weighs as much as these edits.
)


class _Unit(NamedTuple):
    word: Word
    spaced: bool


class RerunStream(Stream):
    def __init__(
        self,
        transcribe: Callable[[ndarray], Transcript],
        grid: Grid,
        sample_rate: int,
        chunk_seconds: float,
        pause_seconds: float,
    ) -> None:
        super().__init__()
        self._transcribe, self._rate, self._pause = transcribe, grid.sample_rate, pause_seconds
        self._mixer, self._resampler = Mixer("a stream"), Resampler(sample_rate, self._rate)
        self._chunk = max(round(max(chunk_seconds, grid.frame_seconds) * self._rate), 1)
        self._longest = min(_LONGEST_PASS_SECONDS, 0.8 * grid.window_seconds)
        self._held = np.empty(0, np.float32)
        self._start = self._passed = 0  # The first sample that is held, and the last pass's end.
        self._agreed: list[_Unit] = []  # The final words of the open utterance.
        self._pending: list[_Unit] = []  # The words that the last pass wrote after those.
        self._language: Language | None = None

    def _feed(self, samples: ndarray, catch_up: bool) -> LiveTranscript | None:
        self._hold(self._resampler.feed(self._mixer.feed(samples)))
        ends = range(self._passed + self._chunk, self._start + len(self._held) + 1, self._chunk)
        for end in ends[-1:] if catch_up else ends:
            self._run_pass(end)
            self._let_go(end / self._rate)
        if not ends:
            return None
        return self._final.with_partial(
            self._joined(self._agreed + self._pending), len(self._agreed)
        )

    def _finish(self) -> None:
        self._hold(self._resampler.feed(self._mixer.finish()))
        self._hold(self._resampler.finish())
        if (end := self._start + len(self._held)) > self._passed:
            self._run_pass(end)
        self._accept(len(self._pending))
        self._end_utterances_at_pauses(np.inf)

    def _hold(self, samples: ndarray) -> None:
        self._held = np.concatenate([self._held, samples])

    def _run_pass(self, end: int) -> None:
        """Transcribe the audio that is held up to sample `end`, and accept what is agreed."""
        result, origin = self._transcribe(self._held[: end - self._start]), self._start / self._rate
        units = [
            _Unit(
                word._replace(start=round(origin + word.start, 3), end=round(origin + word.end, 3)),
                spaced,
            )
            for word, spaced in zip(result.words, result.spaced)
        ]
        known = [unit.word for unit in self._agreed if _middle(unit.word) > origin]
        num_known = _count_known([unit.word for unit in units], known)
        units = self._continuing(units[num_known:], starts_pass=not num_known)

        settled = end / self._rate - _SETTLING_SECONDS
        same = (
            new.word.word == old.word.word and new.word.end <= settled
            for new, old in zip(units, self._pending)
        )
        num_agreed = len(list(itertools.takewhile(bool, same)))
        # Passes that never agree must not hold up the words after them for good.
        num_overdue = sum(unit.word.end < settled - self._longest / 2 for unit in units)
        self._passed, self._pending, self._language = end, units, result.language
        self._accept(max(num_agreed, num_overdue))

    def _continuing(self, units: list[_Unit], starts_pass: bool) -> list[_Unit]:
        """Fit a pass's new words to the final ones before them, in time and in spacing."""
        before = self._joined(self._agreed) or self._final
        if not (units and before):
            return units
        words = itertools.accumulate(
            (unit.word for unit in units),
            lambda last, word: word.after(last),
            initial=before.words[-1],
        )
        spaced = [unit.spaced for unit in units]
        if starts_pass:
            spaced[0] = needs_space(before[-200:], self._joined(units))
        return list(map(_Unit, list(words)[1:], spaced))

    def _accept(self, count: int) -> None:
        self._agreed += self._pending[:count]
        del self._pending[:count]

    def _let_go(self, now: float) -> None:
        """End the utterances that are over, and drop the audio that no later pass needs."""
        self._end_utterances_at_pauses(now)
        first = next((unit.word.start for unit in self._agreed + self._pending), now)
        self._drop_audio_before(first - min(_WORDLESS_SECONDS, self._longest / 2))
        if self._agreed and now - self._start / self._rate > self._longest:
            self._shorten(now)

    def _end_utterances_at_pauses(self, now: float) -> None:
        gaps, done = self._gaps(now), 0
        for count, (end, next_start) in enumerate(gaps, 1):
            if next_start - end >= self._pause:
                self._end_utterance(count - done)
                self._drop_audio_before(end + self._pause / 2)
                done = count

    def _shorten(self, now: float) -> None:
        """Drop the audio before the best gap between final words that leaves some context."""
        gaps = self._gaps(now)
        earliest = now - 0.6 * self._longest
        latest = max(gaps[-1][0] - _CONTEXT_SECONDS, earliest)
        ends_sentence = [bool(FULL_STOP.search(unit.word.word)) for unit in self._agreed]

        def merit(number: int) -> float:
            end, next_start = gaps[number]
            outside = max(earliest - end, end - latest, 0)
            return min(next_start - end, self._pause) + ends_sentence[number] - 2 * outside

        best = max(range(len(gaps)), key=merit)
        self._drop_audio_before(max(sum(gaps[best]) / 2, now - self._longest))
        if ends_sentence[best] or now - self._agreed[0].word.start > LONGEST_UTTERANCE_SECONDS:
            self._end_utterance(best + 1)

    def _gaps(self, now: float) -> list[tuple[float, float]]:
        """Return the end of each final word of the open utterance, and the start of the next."""
        starts = [*(unit.word.start for unit in (self._agreed + self._pending)[1:]), now]
        return [(unit.word.end, start) for unit, start in zip(self._agreed, starts)]

    def _end_utterance(self, count: int) -> None:
        self._final = self._final.with_final(self._joined(self._agreed[:count]))
        del self._agreed[:count]

    def _drop_audio_before(self, seconds: float) -> None:
        start = round(min(max(seconds * self._rate, self._start), self._passed))
        self._held, self._start = self._held[start - self._start :], start

    def _joined(self, units: Sequence[_Unit]) -> Transcript:
        joined = Transcript([unit.word for unit in units], (), [unit.spaced for unit in units])
        joined.language = self._language
        return joined


def _count_known(words: Sequence[Word], final: Sequence[Word]) -> int:
    """Count a pass's first words that stand for the `final` ones, which it may write otherwise.

    Times alone would repeat or lose a word wherever they shift, and letters alone wherever a phrase
    is said twice.
    """
    if not final:
        return 0
    anchor, boundary = _letters(final[-_ANCHOR_WORDS:]), final[-1].end

    def cost(count: int) -> float:
        tail = _letters(words[max(count - 2 * _ANCHOR_WORDS, 0) : count])[-len(anchor) :]
        too_late = _middle(words[count - 1]) - boundary if count else 0
        too_early = boundary - _middle(words[count]) if count < len(words) else 0
        return Levenshtein.distance(tail, anchor) + _EDITS_A_SECOND * max(too_late, too_early, 0)

    return min(range(len(words) + 1), key=cost)


def _letters(words: Sequence[Word]) -> str:
    text = "".join(word.word for word in words).casefold()
    return "".join(filter(str.isalnum, text)) or text


def _middle(word: Word) -> float:
    return (word.start + word.end) / 2
