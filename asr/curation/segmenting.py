"""Cut long recordings and their texts into utterances."""

import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from asr.alignment.coverage import Stretch
from asr.curation.cutter import cut, inside_words
from asr.curation.journal import PartResult, Row
from asr.curation.manifest_job import Counts, ManifestJob, ManifestOptions, Part
from asr.data.hashing import digest
from asr.inference.recordings import read_known_text, text_beside, texts_beside
from asr.runs.run import Run
from asr.support.errors import InputError
from asr.support.log import clock, log
from asr.text.transcripts import Word, join_words

_LOG_SECONDS = 60


class SegmentJob(ManifestJob):
    title = "Segmenting"

    def __init__(self, run: Run, options: ManifestOptions, text: Path | None) -> None:
        super().__init__(run, options)
        self._text = text

    def _text_of(self, part: Part) -> str:
        path = self._text or text_beside(part.path)
        if not (text := read_known_text(path)).strip():
            raise InputError(f"{path} has no text. Write in it what {part.path} says.")
        return text

    def check(self) -> None:
        _ = self.recognizer.aligner  # This refuses a task that cannot align.

    def inputs(self, recordings: Iterable[str]) -> Iterator[Path]:
        return (text for recording in recordings for text in texts_beside(recording)[:1])

    def checked(self, whole: Part) -> Part:
        return whole._replace(key=digest(whole.key, self._text_of(whole)))

    def work(self, parts: Iterator[Part]) -> Iterator[PartResult | InputError]:
        return map(self._segment, parts)

    def _segment(self, part: Part) -> PartResult | InputError:
        logged_at = time.monotonic()

        def log_progress(seconds: float) -> None:
            nonlocal logged_at
            if time.monotonic() - logged_at >= _LOG_SECONDS:
                logged_at = time.monotonic()
                log.info(f"{part.path}: {clock(seconds)} of {clock(part.seconds)}.")

        try:
            alignment = self.recognizer.find_spoken(part.path, self._text_of(part), log_progress)
        except InputError as error:
            return error
        rows = [row for stretch in alignment.stretches for row in self._rows(stretch, part)]
        counts = {
            "untranscribed": sum(end - start for start, end in alignment.untranscribed),
            "unspoken": alignment.num_unspoken,
            "unspellable": len(alignment.unspellable),
        }
        return PartResult(rows, counts, list(alignment.omissions()))

    def _rows(self, stretch: Stretch, part: Part) -> Iterator[Row]:
        known = stretch.words
        words = [Word(word.text, *timing) for word, timing in zip(known, stretch.timings)]
        earliest = max((stretch.previous_end + words[0].start) / 2, 0)
        latest = min((words[-1].end + stretch.next_start) / 2, part.seconds)
        spaced, ends = [word.spaced for word in known], [word.ends_sentence for word in known]
        bounds, longest = (earliest, latest), self.options.max_seconds
        continues = [a or b for a, b in zip(stretch.continues, inside_words(words, spaced))]
        for span, start, end in cut(words, continues, ends, bounds, longest):
            text = join_words(words[span], spaced[span])
            yield {
                "offset": start,
                "duration": round(end - start, 3),
                "text": text,
                "score": round(math.exp(-max(sum(stretch.regrets[span]), 0) / len(text)), 4),
                "original": "".join(word.original for word in known[span]).strip(),
            }

    def left_out(self, counts: Counts) -> Iterator[str]:
        yield f"{counts['untranscribed']:,.1f} s of speech that the text lacks"
        yield f"{counts['unspoken']:,.0f} words of text that are not spoken"
        yield f"{counts['unspellable']:,.0f} words that the run cannot spell, with their speech"
