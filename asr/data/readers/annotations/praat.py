"""Read Praat's TextGrid files in the long, short and binary forms."""

import io
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from asr.data.readers.annotations.tier import Annotation, Tier, speaker_from_tier_name
from asr.support.errors import InputError
from asr.support.files import read_text
from asr.support.imports import import_extra

_BINARY = b"ooBinaryFile"
_WIDE = 0xFFFF  # In place of a length, it says that the length and UTF-16 follow.
_LABEL_OR_NUMBER = re.compile(
    r'("(?:[^"]|"")*")|(?<![^\s=])(-[\d.]+(?:e[-+]?\d+)?|[\d.]+e[-+]?\d+)'
)


def read_textgrid(path: Path) -> list[Tier]:
    """Read the interval tiers. Point tiers are skipped, since they mark no span of speech."""
    pympi = import_extra("pympi", "annotations", f"Reading {path}")
    try:
        with path.open("rb") as file:
            if file.read(len(_BINARY)) == _BINARY:
                named = list(_binary_tiers(file))
            else:
                grid = pympi.TextGrid(xmax=0)
                grid.from_file(io.BytesIO(_rewrite_for_pympi(read_text(path))), "utf-8")
                named = [(t.name, t.intervals) for t in grid.tiers if t.tier_type == "IntervalTier"]
    except (StopIteration, AttributeError, TypeError, ValueError, AssertionError, struct.error):
        raise InputError(
            f"{path} is no whole TextGrid. Save it again from Praat, as a text file."
        ) from None
    tiers = []
    for name, intervals in named:
        speaker, origin = speaker_from_tier_name(name), f"{path}, tier {name}, interval"
        annotations = [
            Annotation(start, end, text.strip(), speaker, f"{origin} {number}")
            for number, (start, end, text) in enumerate(intervals, 1)
            if text.strip()
        ]
        tiers.append(Tier(name, path, annotations))
    return tiers


def _binary_tiers(file: IO[bytes]) -> Iterator[tuple[str, list[tuple[float, float, str]]]]:
    """Yield each interval tier's name and intervals. pympi fails from U+8000 up, as in Hangul."""

    def numbers(form: str) -> tuple[Any, ...]:
        return struct.unpack(f">{form}", file.read(struct.calcsize(f">{form}")))

    def text(length_form: str) -> str:
        (length,) = numbers(length_form)
        if length != _WIDE:
            return str(numbers(f"{length}s")[0].decode("ascii"))
        units = b""
        for _ in range(numbers("H")[0]):  # A pair of surrogates counts as one character.
            (unit,) = numbers("2s")
            units += unit + (numbers("2s")[0] if 0xD8 <= unit[0] <= 0xDB else b"")
        return units.decode("utf-16-be")

    if text("B") != "TextGrid":
        raise ValueError("another kind of Praat's objects")
    *_, has_tiers = numbers("dd?")
    for _ in range(numbers("i")[0] if has_tiers else 0):
        has_intervals, name, (*_, count) = text("B") == "IntervalTier", text("H"), numbers("ddi")
        entries: list[Any] = [
            (*numbers("dd" if has_intervals else "d"), text("H")) for _ in range(count)
        ]
        if has_intervals:
            yield name, entries


def _rewrite_for_pympi(text: str) -> bytes:
    """Rewrite for pympi, which counts lines and reads 1e-05 as 5. Negative times become 0."""

    def rewrite(match: re.Match[str]) -> str:
        return " ".join(match[1].split()) if match[1] else f"{max(float(match[2]), 0):.9f}"

    lines = [line for line in _LABEL_OR_NUMBER.sub(rewrite, text).split("\n") if line.strip()]
    return "\n".join([*lines[:2], "", *lines[2:]]).encode()
