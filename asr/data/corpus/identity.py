"""Identify an utterance by its recording, and by its span and channel in that recording.

An identity is the same under any list, id or path. A corpus's identities are one `DTYPE` array.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy import ndarray

from asr.data.hashing import scramble

# `recording` and `samples` are the marks of `audio/marks.py`, and `samples` may be 0 for unknown.
DTYPE = np.dtype(
    [
        ("recording", "<u8"),
        ("start_ms", "<u4"),
        ("end_ms", "<u4"),
        ("channel", "<i2"),
        ("samples", "<u8"),
    ]
)
ALL_CHANNELS = -1
LATEST_MS = 2**32 - 1
NONE = np.empty(0, DTYPE)

_TOLERANCE_MS = 100  # Times are rounded, and neighbours may share the edge of a pause.
_WRITTEN = re.compile(r"([0-9a-f]{16})@(\d{1,9})-(\d{1,10})(?:/(\d{1,4}))?")


def as_text(identity: np.void) -> str:
    """Format an identity as `RECORDING@START-END` in milliseconds, plus any `/CHANNEL`."""
    recording, start, end, channel, _ = identity.item()
    return f"{recording:016x}@{start}-{end}" + ("" if channel == ALL_CHANNELS else f"/{channel}")


def of_whole_recording(mark: int) -> str:
    """Format the identity of a whole recording from its mark. Indexing fills in the end."""
    return f"{mark:016x}@0-0"


def is_identity(text: str) -> bool:
    return bool((match := _WRITTEN.fullmatch(text)) and int(match[3]) <= LATEST_MS)


def from_texts(texts: Iterable[str]) -> ndarray:
    """Read what `as_text` wrote. Raise ValueError for anything else."""
    rows = []
    for text in texts:
        if not (is_identity(text) and (match := _WRITTEN.fullmatch(text))):
            raise ValueError(f"{text!r} is no identity")
        channel = int(match[4] or ALL_CHANNELS)
        rows.append((int(match[1], 16), int(match[2]), int(match[3]), channel, 0))
    return np.array(rows, DTYPE)


def fingerprint(identities: ndarray, in_order: bool = False) -> str:
    """Hash these utterances' identities without their end times, which lists round."""
    starts = _start_keys(identities) if in_order else np.sort(_start_keys(identities))
    return hashlib.sha256(starts.astype("<u8").data).hexdigest()[:24]


def union(first: ndarray, second: ndarray) -> ndarray:
    joined = np.concatenate([first, second])
    keys = scramble(_start_keys(joined) + joined["end_ms"]) ^ joined["samples"]
    return joined[np.unique(keys, return_index=True)[1]]


def are_among(identities: ndarray, others: ndarray) -> ndarray:
    """Return a mask of the identities that are the same utterance as one of `others`."""
    mask = np.zeros(len(identities), bool)
    mask[[position for position, _ in matches(identities, others)]] = True
    return mask


def matches(identities: ndarray, others: ndarray) -> Iterator[tuple[int, int]]:
    """Yield, in order, each pair of positions at which the two arrays have the same utterance."""
    ends: dict[int, list[tuple[int, int]]] = {}
    starts, other_starts = _start_keys(identities), _start_keys(others)
    for number, (start, end) in enumerate(zip(other_starts.tolist(), others["end_ms"].tolist())):
        ends.setdefault(start, []).append((number, end))
    for position in np.isin(starts, other_starts).nonzero()[0].tolist():
        for number, end in ends[int(starts[position])]:
            if abs(int(identities["end_ms"][position]) - end) <= _TOLERANCE_MS:
                yield position, number


def share_audio(identities: ndarray, others: ndarray) -> ndarray:
    """Return a mask of the identities that overlap one of `others` or have the same samples."""
    mask = np.isin(identities["samples"], others["samples"][others["samples"] != 0])
    candidates = np.isin(identities["recording"], others["recording"])
    for channel in np.unique(identities["channel"][candidates]).tolist():
        chosen = candidates & (identities["channel"] == channel)
        audible = np.isin(others["channel"], [channel, ALL_CHANNELS]) | (channel == ALL_CHANNELS)
        mask[chosen] |= _overlap(identities[chosen], others[audible])
    return mask


def _overlap(identities: ndarray, others: ndarray) -> ndarray:
    """Lay all recordings end to end on one line of time, and search the others' spans there."""
    recordings = np.unique(np.r_[identities["recording"], others["recording"]])

    def on_timeline(spans: ndarray) -> tuple[ndarray, ndarray]:
        origins = np.searchsorted(recordings, spans["recording"]) * (LATEST_MS + 1)
        starts, ends = origins + spans["start_ms"], origins + spans["end_ms"]
        margins = np.minimum((ends - starts) // 4, _TOLERANCE_MS // 2)
        return starts + margins, ends - margins

    (starts, ends), (other_starts, other_ends) = on_timeline(identities), on_timeline(others)
    order = other_starts.argsort()
    latest_ends = np.r_[-1, np.maximum.accumulate(other_ends[order])]
    return latest_ends[np.searchsorted(other_starts[order], ends)] > starts


def _start_keys(identities: ndarray) -> ndarray:
    """Return one number for each identity that combines its recording, start and channel."""
    channels = (identities["channel"] - ALL_CHANNELS).astype(np.uint64) << np.uint64(32)
    return identities["recording"] ^ scramble(channels + identities["start_ms"])
