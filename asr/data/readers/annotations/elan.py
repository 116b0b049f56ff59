"""ELAN's `.eaf` files, by way of pympi."""

import collections
import re
import tempfile
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from asr.data.readers.annotations.tier import Annotation, Tier, speaker_named
from asr.support.errors import InputError
from asr.support.files import read_text
from asr.support.imports import import_extra


def read_eaf(path: Path, recording: Path) -> list[Tier]:
    pympi = import_extra("pympi", "annotations", f"Reading {path}")
    # An editor that saves in another encoding leaves the declaration as it was.
    content = re.sub(r"^\s*<\?xml.*?\?>", "", read_text(path))
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:  # pympi takes only a path.
        copy.write(content)
        copy.flush()
        try:
            eaf = pympi.Eaf(copy.name, suppress_version_warning=True)
            shift = _time_origin(eaf, recording)
            return [_read_tier(eaf, name, path, shift) for name in eaf.tiers]
        except Exception as error:  # It has no exception of its own.
            cause = error.__context__ or repr(error)
            raise InputError(
                f"{path} is no whole ELAN file ({cause}). Save it again from ELAN."
            ) from None


def _time_origin(eaf: Any, recording: Path) -> int:
    """Where the annotations' time 0 lies in this recording, in milliseconds."""
    origins = {
        PureWindowsPath(unquote(media.get("MEDIA_URL", ""))).name.lower(): media.get("TIME_ORIGIN")
        for media in eaf.media_descriptors
    }
    only = next(iter(origins.values())) if len(origins) == 1 else None
    return int(origins.get(recording.name.lower(), only) or 0)


def _read_tier(eaf: Any, name: str, path: Path, shift: int) -> Tier:
    """The parts of a subdivision that have no times of their own are joined into one text."""
    aligned, referring, attributes, _ = eaf.tiers[name]
    texts = collections.defaultdict(list)
    for key, (_, _, text, _) in aligned.items():
        texts[_times_of(eaf, key)].append(text)
    for key in _in_order(referring):
        texts[_times_of(eaf, key)].append(referring[key][1])
    speaker = _speaker_of(eaf, name)
    annotations = []
    for times, parts in sorted(texts.items()):
        if text := " ".join(" ".join(parts).split()):
            start, end = ((time + shift) / 1000 for time in times)
            origin = f"{path}, tier {name}, at {start:.3f} s"
            annotations.append(Annotation(start, end, text, speaker, origin))
    return Tier(name, path, annotations, is_dependent=bool(attributes.get("PARENT_REF")))


def _speaker_of(eaf: Any, name: str) -> str:
    attributes = eaf.tiers[name][2]
    if participant := (attributes.get("PARTICIPANT") or "").strip():
        return participant
    parent = attributes.get("PARENT_REF")
    return _speaker_of(eaf, parent) if parent else speaker_named(name)


def _in_order(referring: dict[str, Any]) -> list[str]:
    """Each annotation of a subdivision names the one before it."""

    def place(key: str) -> int:
        before = referring[key][2]
        return 1 + place(before) if before else 0

    return sorted(referring, key=place)


def _times_of(eaf: Any, key: str) -> tuple[int, int]:
    """An annotation's own, or else those of the nearest stretch around it that has times."""
    aligned, referring, _, _ = eaf.tiers[eaf.annotations[key]]
    if key in referring:
        return _times_of(eaf, referring[key][0])
    first, last = aligned[key][:2]
    return _follow(eaf, aligned, first, 1), _follow(eaf, aligned, last, 0)


def _follow(eaf: Any, aligned: dict[str, Any], slot: str, side: int) -> int:
    """A slot's time. One without is shared with a neighbour, whose other end is then taken."""
    if (time := eaf.timeslots[slot]) is not None:
        return int(time)
    further = [slots[1 - side] for slots in aligned.values() if slots[side] == slot]
    if not further:
        raise ValueError(f"the time slot {slot} has no time")
    return _follow(eaf, aligned, further[0], side)
