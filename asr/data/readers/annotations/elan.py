"""Read ELAN's `.eaf` files with pympi."""

import collections
import re
import tempfile
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from asr.data.readers.annotations.tier import Annotation, Tier, speaker_from_tier_name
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
        except Exception as error:  # pympi has no exception type of its own.
            cause = error.__context__ or repr(error)
            raise InputError(
                f"{path} is no whole ELAN file ({cause}). Save it again from ELAN."
            ) from None


def _time_origin(eaf: Any, recording: Path) -> int:
    """Return the position of the annotations' time 0 in this recording, in milliseconds."""
    origins = {
        PureWindowsPath(unquote(media.get("MEDIA_URL", ""))).name.lower(): media.get("TIME_ORIGIN")
        for media in eaf.media_descriptors
    }
    only = next(iter(origins.values())) if len(origins) == 1 else None
    return int(origins.get(recording.name.lower(), only) or 0)


def _read_tier(eaf: Any, name: str, path: Path, shift: int) -> Tier:
    """Read one tier. The untimed parts of a subdivision are joined into one text."""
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
    return _speaker_of(eaf, parent) if parent else speaker_from_tier_name(name)


def _in_order(referring: dict[str, Any]) -> list[str]:
    """Sort a subdivision's annotation ids. Each annotation names the one before it."""

    def position(key: str) -> int:
        before = referring[key][2]
        return 1 + position(before) if before else 0

    return sorted(referring, key=position)


def _times_of(eaf: Any, key: str) -> tuple[int, int]:
    """Return an annotation's times, or else those of the nearest enclosing span that has times."""
    aligned, referring, _, _ = eaf.tiers[eaf.annotations[key]]
    if key in referring:
        return _times_of(eaf, referring[key][0])
    first, last = aligned[key][:2]
    return _slot_time(eaf, aligned, first, 1), _slot_time(eaf, aligned, last, 0)


def _slot_time(eaf: Any, aligned: dict[str, Any], slot: str, side: int) -> int:
    """Return a slot's time. For an untimed slot, use the far end of the neighbour sharing it."""
    if (time := eaf.timeslots[slot]) is not None:
        return int(time)
    further = [slots[1 - side] for slots in aligned.values() if slots[side] == slot]
    if not further:
        raise ValueError(f"the time slot {slot} has no time")
    return _slot_time(eaf, aligned, further[0], side)
