"""Turn rows into utterances, whichever of the usual names their columns have."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asr.data import audio
from asr.data.source import Source
from asr.data.tables import read_rows
from asr.data.utterance import Audio, Utterance

# The first name that a list has wins. SpeechBrain's own come first, as its lists have many others.
_NAMES = {
    "audio": "wav audio audio_filepath audio_path audio_file wav_filename wav_path file_name path "
    "filepath file_path filename file",
    "text": "wrd text sentence transcript transcription normalized_text words",
    "id": "id utt_id utterance_id utt key",
    "speaker": "speaker speaker_id spk_id spk speaker_name client_id label",
    "duration": "duration length seconds",
    "offset": "offset",
    "start": "start start_time",
    "end": "end stop end_time",
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def find_columns(names: Iterable[str], source: Source) -> dict[str, list[str]]:
    """For each role, the columns that could have it, the best first."""
    by_plain = {_plain(name): name for name in names}
    chosen: dict[Any, str] = source.config.columns
    return {
        role: [
            by_plain[_plain(name)]
            for name in ([chosen[role]] if role in chosen else usual.split())
            if _plain(name) in by_plain
        ]
        for role, usual in _NAMES.items()
    }


def read_list(source: Source, path: Path, duration_cuts: bool = False) -> Iterator[Utterance]:
    """The utterances of a JSON or delimited list with an audio and a text column."""

    def is_header(names: list[str]) -> bool:
        found = find_columns(names, source)
        return bool(found["audio"] and found["text"])

    layouts: dict[tuple[str, ...], list[str | None]] = {}
    for origin, row in read_rows(source, path, is_header):
        if (layout := layouts.get(names := tuple(row))) is None:
            layout = layouts[names] = choose_columns(names, source, path)
        written, text, name, speaker, stated, offset, start, end = map(row.get, layout)  # type: ignore[arg-type]
        if isinstance(written, dict):
            written = written.get("path")
        if not written or not isinstance(written, str):
            source.reject(origin, 'it has no "audio" path. Add one, or set data.columns.')
        elif not isinstance(text, str) and type(text) is not int:
            source.reject(origin, 'it has no "text" as a string. Add one, or set data.columns.')
        else:
            where, seconds = Audio(source.locate(written, path)), as_seconds(stated)
            try:
                if offset not in (None, ""):
                    length = None if stated in (None, "") else _time(stated)
                    where = Audio(where.source, _time(offset), length)
                elif start not in (None, "") and end not in (None, ""):
                    where = _between(where, _time(start), _time(end), seconds, layout[-1], source)
                elif duration_cuts and seconds and seconds > 0:
                    where = Audio(where.source, 0.0, seconds, kind="head")
            except ValueError as error:
                source.reject(origin, str(error))
                continue
            yield Utterance(as_name(name), where, str(text), as_name(speaker), seconds, origin)


def choose_columns(names: Iterable[str], source: Source, path: Path) -> list[str | None]:
    """A column or None for each role, in the order of `_NAMES`."""
    found = find_columns(names, source)
    for role in ("audio", "text"):
        if len(found[role]) > 1:
            source.note(
                f"{path}: the {role} is taken from {found[role][0]}, and not from "
                f"{' or '.join(found[role][1:])}. data.columns chooses."
            )
    return [candidates[0] if candidates else None for candidates in found.values()]


def as_name(value: Any) -> str:
    return "" if value is None or value != value else str(value).strip()


def as_seconds(value: Any) -> float | None:
    """A number, also as text such as "3,5", "3.5 s" or "0:03.5". None if it is no time."""
    if type(value) in (float, int):
        return value if abs(value) < 1e12 else None
    if not isinstance(value, str):
        return None
    try:
        parts = value.strip().removesuffix("s").replace(",", ".").split(":")
        seconds = sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) else None


def _time(value: Any) -> float:
    if (seconds := as_seconds(value)) is None:
        raise ValueError(f"{value!r} cuts a segment, but is no time. Write it in seconds.")
    return seconds


def _between(
    where: Audio, start: float, end: float, stated: float | None, column: str | None, source: Source
) -> Audio:
    """A start and an end count seconds, but SpeechBrain's `start` and `stop` count samples."""
    in_samples = _plain(column or "") == "stop" and start % 1 == end % 1 == 0
    if not in_samples or (stated and abs(end - start - stated) <= audio.TOLERANCE_SECONDS):
        return Audio(where.source, start, end - start)
    try:
        whole = audio.probe(where, math.inf)
    except audio.AudioError:  # Indexing reports it.
        return where
    length = (end - start) / whole.rate
    if stated and abs(stated - whole.seconds) <= audio.TOLERANCE_SECONDS < abs(stated - length):
        source.note(
            "start and stop disagree with a duration that is the whole file's, which is read."
        )
        return where
    return Audio(where.source, start / whole.rate, length)
