"""Transcribe recordings that have no text into a manifest."""

import itertools
import math
from collections.abc import Container, Iterator

from asr.curation.cutter import cut, inside_words
from asr.curation.journal import PartResult, Row
from asr.curation.manifest_job import Counts, ManifestJob, Part
from asr.data.hashing import digest
from asr.inference.sources import WindowSource
from asr.support.errors import InputError
from asr.support.files import read_text
from asr.text.sentences import sentence_ends
from asr.text.transcripts import Transcript, join_words, most_common

# A long recording is done in parts of about this length. Each part runs two windows of its
# neighbours too, and is the most that a kill costs.
PART_SECONDS = 1200
_GROUP_SECONDS = 300  # Short recordings reach the journal together.
_FEWEST_WINDOWS = 2  # Each part has at least this many.
_STORED_PART_SECONDS = 300  # The length of the parts in a journal from release dee7fc2.


class LabelJob(ManifestJob):
    title = "Labelling"

    def settings(self) -> list[object]:
        return [*super().settings(), (path := self.options.hotwords) and read_text(path)]

    def check(self) -> None:
        self.recognizer.transcribe_many([], hotwords=self.options.hotwords)

    def split(self, whole: Part, done: Container[str]) -> list[Part]:
        stored = _parts(whole, math.ceil(whole.seconds / _STORED_PART_SECONDS))
        if all(part.key in done for part in stored):
            return stored
        most = self._num_windows(whole) // _FEWEST_WINDOWS
        count = max(min(math.ceil(whole.seconds / PART_SECONDS), most), 1)
        return _parts(whole._replace(key=digest(whole.key, "in windows")), count)

    def grouped(self, parts: list[Part]) -> list[list[Part]]:
        groups: list[list[Part]] = []
        seconds = math.inf
        for part in parts:
            length = part.seconds / part.num_parts
            if (seconds := seconds + length) > min(_GROUP_SECONDS, PART_SECONDS):
                groups.append([])
                seconds = length
            groups[-1].append(part)
        return groups

    def work(self, parts: Iterator[Part]) -> Iterator[PartResult | InputError]:
        parts, ahead = itertools.tee(parts)
        sources = map(self._source, ahead)
        outcomes = self.recognizer.transcribe_sources(sources, self.options.hotwords)
        for outcome, part in zip(outcomes, parts):
            if isinstance(outcome, InputError):
                yield outcome
                continue
            transcript, (start, end) = outcome
            bounds = start, min(end, part.seconds)
            rows = list(self._rows(transcript, bounds))
            wordless = bounds[1] - start - sum(row["duration"] for row in rows)
            yield PartResult(rows, {"wordless": wordless}, [])

    def _num_windows(self, part: Part) -> int:
        """Count the windows that lie well inside the recording."""
        grid = self.recognizer.cutter.grid
        return int((part.seconds - grid.window_seconds) / (grid.hop_frames * grid.frame_seconds))

    def _source(self, part: Part) -> WindowSource:
        """Return a part's share of the whole recording's windows, so that the words agree."""
        count = self._num_windows(part)
        first, stop = (count * n // part.num_parts for n in (part.number, part.number + 1))
        is_last = part.number + 1 == part.num_parts
        windows = self.recognizer.cutter.window_range(part.path, first, None if is_last else stop)
        return WindowSource(windows, part.seconds / part.num_parts)

    def _rows(self, transcript: Transcript, bounds: tuple[float, float]) -> Iterator[Row]:
        words, spaced = transcript.words, transcript.spaced
        ends = sentence_ends(words)
        continues = inside_words(words, spaced)
        for span, start, end in cut(words, continues, ends, bounds, self.options.max_seconds):
            letters = sum(len(word.word) for word in words[span])
            score = sum(len(word.word) * word.confidence for word in words[span]) / letters
            language = most_common(transcript.languages[span])
            yield {
                "offset": start,
                "duration": round(end - start, 3),
                "text": join_words(words[span], spaced[span]),
                "score": round(score, 4),
                "labelled_by": "model",
                **(language.as_row() if language else {}),
            }

    def left_out(self, counts: Counts) -> Iterator[str]:
        yield f"{max(counts['wordless'], 0):,.1f} s in which the model finds no word"


def _parts(whole: Part, count: int) -> list[Part]:
    keys = (digest(whole.key, number, count) for number in range(count))
    return [whole._replace(key=key, number=n, num_parts=count) for n, key in enumerate(keys)]
