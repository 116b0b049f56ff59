"""Turn passages into words with their times, confidences and spaces."""

import math
from collections.abc import Iterable, Sequence

from numpy import ndarray

from asr.decoding.confidence import Calibration, Evidence, confidences
from asr.decoding.decoder import Labels
from asr.decoding.word_times import words_on
from asr.inference.passage import Passage
from asr.text.scripts import needs_space
from asr.text.transcripts import Transcript, Word, join_words

_CONTEXT_WORDS = 40  # Enough to show whether the model parts a script without spaces into words.


class Wording:
    def __init__(self, labels: Labels, calibration: Calibration | None = None) -> None:
        self.labels, self._calibration = labels, calibration

    def transcript(
        self,
        passages: Iterable[Passage],
        before: Transcript | None = None,
        evidence: list[Evidence] | None = None,
    ) -> Transcript:
        """The transcript of these passages, which may continue the one `before`.

        Each word's evidence is appended to `evidence`, if that is given.
        """
        words = before.words[-_CONTEXT_WORDS:] if before else []
        spaced = before.spaced[-_CONTEXT_WORDS:] if before else []
        num_before, nbest, count = len(words), [], 0
        for passage in passages:
            framed = words_on(passage.path, passage.log_probabilities, self.labels)
            rows, times, first = [word.evidence for word in framed], passage.times, len(words)
            for word, chance in zip(framed, confidences(rows, self._calibration).tolist()):
                timed = Word(word.text, *seconds_at(word.start, word.end, times), round(chance, 4))
                words.append(timed.after(words[-1]) if words else timed)
                spaced.append(word.spaced)
            if framed and first:
                spaced[first] = self._has_space(words, spaced, first)
            if evidence is not None:
                evidence += rows
            nbest, count = list(passage.nbest), count + 1
        return Transcript(words[num_before:], nbest if count == 1 else (), spaced[num_before:])

    def _has_space(self, words: Sequence[Word], spaced: Sequence[bool], join: int) -> bool:
        """Whether a space comes before the word at a join of two passages."""
        sides = slice(max(join - _CONTEXT_WORDS, 0), join), slice(join, join + _CONTEXT_WORDS)
        texts = (join_words(words[side], spaced[side]) for side in sides)
        return needs_space(*texts)


def seconds_at(start: float, end: float, times: ndarray) -> tuple[float, float]:
    """The times of a span of frames, which need not be whole. `times` are a passage's."""
    first, last = math.floor(start), math.ceil(end) - 1
    (opens, closes), (last_opens, last_closes) = times[first].tolist(), times[last].tolist()
    begins = opens + (start - first) * (closes - opens)
    return round(begins, 3), round(last_opens + (end - last) * (last_closes - last_opens), 3)
