"""Give each utterance of an index its identity."""

import functools
import math
import time

import numpy as np
from numpy import ndarray

from asr.data.audio.marks import mark_of_name, recording_mark, samples_mark
from asr.data.corpus import identity
from asr.data.corpus.durations import EXHAUSTIVE_LIMIT
from asr.data.corpus.index import Records
from asr.support.parallel import parallel_map

_CHUNK = 64  # Utterances for a thread at once.
_QUICK_SECONDS = 1e-4  # For an utterance. Storage that takes longer is read on all cores.
_RECENT = 2**14  # Recordings whose marks are kept for their other segments.


def mark_recordings(records: Records, identities: ndarray) -> ndarray:
    """Fill in each `recording` that the corpus did not state. Return a mask of the unreadable."""
    recent_mark = functools.lru_cache(_RECENT)(recording_mark)
    marks, is_unreadable = identities["recording"], np.zeros(len(records), bool)

    def mark_chunk(first: int) -> None:
        chunk = marks[first : first + _CHUNK].tolist()
        for number, recording in enumerate(records.recordings(first, first + _CHUNK)):
            if not (mark := chunk[number] or recent_mark(*recording)):
                is_unreadable[first + number] = True
            chunk[number] = mark or mark_of_name(" ".join(recording))
        marks[first : first + _CHUNK] = np.array(chunk, np.uint64)

    # While reads come from memory, threads would only queue for the interpreter's lock.
    firsts, started, done = range(0, len(records), _CHUNK), time.monotonic(), 0
    while done < len(firsts) and time.monotonic() - started < 0.1 + done * _CHUNK * _QUICK_SECONDS:
        mark_chunk(firsts[done])
        done += 1
    for _ in parallel_map(mark_chunk, firsts[done:], len(firsts) - done, "Identifying recordings"):
        pass
    return is_unreadable


def mark_spans(records: Records, identities: ndarray, seconds: ndarray) -> None:
    """Fill in each end that the corpus did not state, and in a small index each `samples`."""
    ends = identities["start_ms"] + np.nan_to_num(np.ceil(1000 * seconds), nan=math.inf)
    is_open = identities["end_ms"] == 0
    identities["end_ms"][is_open] = ends[is_open].clip(max=identity.LATEST_MS)
    if len(records) <= EXHAUSTIVE_LIMIT:
        readable = (~np.isnan(seconds)).nonzero()[0]
        spans = (records[position].audio for position in readable)
        marks = parallel_map(samples_mark, spans, len(readable), "Identifying utterances")
        identities["samples"][readable] = np.array(list(marks), np.uint64)
