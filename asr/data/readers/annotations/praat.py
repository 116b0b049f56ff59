"""Praat's TextGrid files in the long, short and binary forms, by way of pympi."""

import io
import re
import struct
from pathlib import Path

from asr.data.readers.annotations.tier import Annotation, Tier, speaker_named
from asr.support.errors import InputError
from asr.support.files import read_text
from asr.support.imports import import_extra

_LABEL_OR_NUMBER = re.compile(
    r'("(?:[^"]|"")*")|(?<![^\s=])(-[\d.]+(?:e[-+]?\d+)?|[\d.]+e[-+]?\d+)'
)


def read_textgrid(path: Path) -> list[Tier]:
    """Its interval tiers. A point tier gives no stretch of speech."""
    grid = import_extra("pympi", "annotations", f"Reading {path}").TextGrid(xmax=0)
    content = path.read_bytes()
    try:
        is_binary = content.startswith(b"ooBinaryFile")
        grid.from_file(io.BytesIO(content if is_binary else _regular(read_text(path))), "utf-8")
    except (StopIteration, AttributeError, TypeError, ValueError, AssertionError, struct.error):
        raise InputError(
            f"{path} is no whole TextGrid. Save it again from Praat, as a text file."
        ) from None
    tiers = []
    for tier in (tier for tier in grid.tiers if tier.tier_type == "IntervalTier"):
        speaker, origin = speaker_named(tier.name), f"{path}, tier {tier.name}, interval"
        annotations = [
            Annotation(start, end, text.strip(), speaker, f"{origin} {number}")
            for number, (start, end, text) in enumerate(tier.intervals, 1)
            if text.strip()
        ]
        tiers.append(Tier(tier.name, path, annotations))
    return tiers


def _regular(text: str) -> bytes:
    """pympi counts lines, and would read the time 1e-05 as 5. A time before 0 is the start."""

    def rewrite(match: re.Match[str]) -> str:
        return " ".join(match[1].split()) if match[1] else f"{max(float(match[2]), 0):.9f}"

    lines = [line for line in _LABEL_OR_NUMBER.sub(rewrite, text).split("\n") if line.strip()]
    return "\n".join([*lines[:2], "", *lines[2:]]).encode()
