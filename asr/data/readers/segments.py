"""Work out which part of a file a row means: the span that its times cut, and its channel."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from asr.data.audio import TOLERANCE_SECONDS, AudioError, Extent, try_probe
from asr.data.readers.source import Source
from asr.data.utterance import Audio

_ROUNDING_SECONDS = 0.02
_CHANNEL_NAMES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}

Layout = dict[str, str]  # Maps each role that a row has to its column.


class Span(NamedTuple):
    start: float
    seconds: float | None  # None reads to the end.
    columns: tuple[str, ...]  # The span was read from the columns with these roles.


class Cutter:
    """Cut the audio of one list's rows. `list_paths` rereads the list for each row's path."""

    def __init__(
        self,
        source: Source,
        name: str,
        duration_cuts: bool,
        list_paths: Callable[[], Iterable[str]],
    ) -> None:
        self.source, self.name, self.duration_cuts = source, name, duration_cuts
        self._list_paths = list_paths
        self._probe = functools.lru_cache(maxsize=1024)(_probe)
        # Maps each log message to the first row that it applies to.
        self._examples: dict[str, str] = {}

    def cut(
        self, path: str, written: str, cells: dict[str, Any], layout: Layout, origin: str
    ) -> Audio:
        """Return a row's audio. `cells` is keyed by role. Raise ValueError for an invalid time."""
        channel = self._channel(path, cells, layout, origin) if "channel" in cells else None
        stated = as_seconds(cells.get("duration"))
        span = self._span(path, cells, layout, stated)
        if not span:
            # Where a column of offsets cuts, an empty one is 0.
            if (self.duration_cuts or "offset" in cells) and stated and stated > 0:
                return Audio(path, 0.0, stated, channel, "head")
            return Audio(path, channel=channel)
        columns = " and ".join(layout[role] for role in span.columns if role in layout)
        if self._is_already_cut(path, written, span, stated):
            message = (
                f"files that are already cut to their length are read whole, whatever {columns} say"
            )
            self._examples.setdefault(message, origin)
            return Audio(path, channel=channel)
        message = (
            f'{columns} cut the audio. data.columns.{span.columns[0]}="" reads the files whole'
        )
        self._examples.setdefault(message, origin)
        if self._is_rounded(path, written, span):
            return Audio(path, channel=channel)
        return Audio(path, span.start, span.seconds, channel)

    def note(self) -> None:
        for message, origin in self._examples.items():
            self.source.note(f"In {self.name}, {message} (as at {origin.rpartition(', ')[2]}).")

    def _span(
        self, path: str, cells: dict[str, Any], layout: Layout, stated: float | None
    ) -> Span | None:
        if "offset" not in cells and "end" not in cells:
            return None
        offset, duration, start, end = (
            None if cells.get(role) in (None, "") else cells[role]
            for role in ("offset", "duration", "start", "end")
        )
        if offset is not None:
            first, seconds = _time(offset), None if duration is None else _time(duration)
            return Span(first, seconds, ("offset", "duration"))
        if "start" not in cells or "end" not in cells or (start is None and end is None):
            return None
        first, last = _time(start or 0), None if end is None else _time(end)
        seconds = stated if last is None else last - first
        # SpeechBrain's `start` and `stop` count samples.
        in_samples = layout["end"].lower() == "stop" and first % 1 == (last or 0) % 1 == 0
        agrees = stated and last is not None and abs(last - first - stated) <= TOLERANCE_SECONDS
        if in_samples and not agrees:
            if not (extent := self._probe(path)):
                return None
            seconds = stated if last is None else (last - first) / extent.rate
            first /= extent.rate
        return Span(first, seconds, ("start", "end"))

    def _is_rounded(self, path: str, written: str, span: Span) -> bool:
        """Return True if the span is the whole file, with its length rounded down to seconds."""
        if span.start or not span.seconds or span.seconds < 0 or span.seconds % 1:
            return False
        is_near = (extent := self._probe(path)) and 0 < extent.seconds - span.seconds < 1
        return bool(is_near) and self._rows_of_file[written] == 1

    def _is_already_cut(self, path: str, written: str, span: Span, stated: float | None) -> bool:
        """Return True if the times refer to the longer recording that this file was cut from."""
        seconds = math.inf if span.seconds is None else span.seconds
        disagrees = stated is not None and abs(stated - seconds) > TOLERANCE_SECONDS
        if not (span.start or disagrees) or not (extent := self._probe(path)):
            return False
        overshoots = span.start + seconds > extent.seconds
        tolerance = TOLERANCE_SECONDS if overshoots else _ROUNDING_SECONDS
        if abs(seconds - extent.seconds) <= tolerance:
            return True
        # Rows that share a file are its segments, and their duration is that of the recording.
        is_stated_whole = stated is not None and abs(stated - extent.seconds) <= TOLERANCE_SECONDS
        return disagrees and is_stated_whole and self._rows_of_file[written] == 1

    @functools.cached_property
    def _rows_of_file(self) -> collections.Counter[str]:
        return collections.Counter(self._list_paths())

    def _channel(self, path: str, cells: dict[str, Any], layout: Layout, origin: str) -> int | None:
        value = cells["channel"]
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        name = "" if value is None else str(value).strip().lower().removesuffix(".0")
        channel = int(name) if name.isdecimal() else _CHANNEL_NAMES.get(name)
        if channel is None and name not in ("", "average"):
            message = f"{layout['channel']} names no single channel of the audio, so all are mixed"
            self._examples.setdefault(message, origin)
        if channel == 1 and (extent := self._probe(path)) and extent.channels == 1:
            message = f"mono files are read as they are, whatever {layout['channel']} says"
            self._examples.setdefault(message, origin)
            return None
        return channel


def as_seconds(value: Any) -> float | None:
    """Parse a number, or text such as "3,5", "3.5 s" or "0:03.5". Return None for anything else."""
    if type(value) in (float, int):
        return value if abs(value) < 1e12 else None
    if not isinstance(value, str):
        return None
    try:
        parts = value.strip().removesuffix("s").replace(",", ".").split(":")
        seconds = sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))
    except (ValueError, OverflowError):
        return None
    return seconds if abs(seconds) < 1e12 else None


def _time(value: Any) -> float:
    if (seconds := as_seconds(value)) is None:
        raise ValueError(f"{value!r} cuts a segment, but is no time. Write it in seconds.")
    return seconds


def _probe(path: str) -> Extent | None:
    extent = try_probe(Audio(path))
    return None if isinstance(extent, AudioError) else extent  # Indexing reports the error.
