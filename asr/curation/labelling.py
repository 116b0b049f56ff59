"""Let a model write the texts of recordings that have none."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from asr.curation.cutter import cut
from asr.curation.journal import PartResult
from asr.curation.manifest_job import Counts, ManifestJob, ManifestOptions, Part
from asr.data import audio
from asr.data.hashing import digest
from asr.data.utterance import Audio
from asr.inference.recognizer import Recognizer
from asr.support.errors import InputError
from asr.support.files import read_text
from asr.text.transcripts import Transcript, join_words

PART_SECONDS = 300  # About the most that a kill costs a rank.
# Two parts meet in the quietest stretch of this length, within reach of an even division.
_QUIET_SECONDS, _REACH_SECONDS = 0.3, 10


class LabelJob(ManifestJob):
    task = "Labelling"

    def __init__(self, options: ManifestOptions, hotwords: Path | None) -> None:
        super().__init__(options)
        self._hotwords = hotwords

    def settings(self) -> list[object]:
        return [*super().settings(), self._hotwords and read_text(self._hotwords)]

    def check(self, recognizer: Recognizer) -> None:
        recognizer.transcribe_many([], hotwords=self._hotwords)

    def parts_of(self, whole: Part) -> list[Part]:
        count = math.ceil(whole.seconds / PART_SECONDS)
        keys = (digest(whole.key, number, count) for number in range(count))
        return [whole._replace(key=key, number=n, num_parts=count) for n, key in enumerate(keys)]

    def grouped(self, parts: list[Part]) -> list[list[Part]]:
        """Short recordings share batches. The ranks have no say in which."""
        groups: list[list[Part]] = []
        seconds = math.inf
        for part in parts:
            if (seconds := seconds + part.seconds / part.num_parts) > PART_SECONDS:
                groups.append([])
                seconds = part.seconds / part.num_parts
            groups[-1].append(part)
        return groups

    def work(self, recognizer: Recognizer, parts: list[Part]) -> list[PartResult | InputError]:
        rate, loaded = recognizer.sample_rate, {}
        results: dict[Part, PartResult | InputError] = {}
        for part in parts:
            try:
                loaded[part] = _load(part, rate)
            except InputError as error:
                results[part] = error
        recordings = (samples for _, samples in loaded.values())
        transcripts = recognizer.transcribe_many(recordings, rate, self._hotwords)
        for (part, (start, samples)), transcript in zip(loaded.items(), transcripts):
            if isinstance(transcript, InputError):
                results[part] = transcript
                continue
            rows = list(self._rows(transcript, start, len(samples) / rate))
            wordless = len(samples) / rate - sum(row["duration"] for row in rows)
            results[part] = PartResult(rows, {"wordless": wordless}, [])
        return [results[part] for part in parts]

    def _rows(
        self, transcript: Transcript, offset: float, seconds: float
    ) -> Iterator[dict[str, Any]]:
        words = transcript.words
        ends = [word.word[-1] in ".!?。！？" for word in words]
        for own, start, end in cut(words, ends, (0, seconds), self.options.max_seconds):
            sizes = [len(word.word) for word in words[own]]
            score = np.average([word.confidence for word in words[own]], weights=sizes)
            yield {
                "offset": round(offset + start, 3),
                "duration": round(end - start, 3),
                "text": join_words(words[own], transcript.spaced[own]),
                "score": round(float(score), 4),
                "labelled_by": "model",
            }

    def left_out(self, counts: Counts) -> Iterator[str]:
        yield f"{max(counts['wordless'], 0):,.1f} s in which the model hears no word"


def _load(part: Part, rate: int) -> tuple[float, ndarray]:
    """The part's start in seconds, and its samples."""
    start = _boundary(part, part.number) if part.number else 0.0
    seconds = _boundary(part, part.number + 1) - start if part.number + 1 < part.num_parts else None
    return start, audio.load(Audio(part.path, start, seconds), rate)


def _boundary(part: Part, number: int) -> float:
    """Where the part of this number starts. The ranks on both sides find the same."""
    reach = min(_REACH_SECONDS, part.seconds / part.num_parts / 4)
    earliest = round(part.seconds * number / part.num_parts - reach, 3)
    samples, rate = audio.decode(Audio(part.path, earliest, 2 * reach))
    energy, size = np.square(samples, dtype=float).cumsum(), round(_QUIET_SECONDS * rate)
    return round(earliest + (int((energy[size:] - energy[:-size]).argmin()) + size / 2) / rate, 3)
