"""Find the length of each utterance in an index. A stated length is used if the audio agrees."""

import math
import time
from pathlib import Path

import numpy as np
from numpy import ndarray

from asr.data.audio import RETRY_SECONDS, TOLERANCE_SECONDS, AudioError, try_probe
from asr.data.corpus.index import Records
from asr.data.readers.source import Source
from asr.support.parallel import parallel_map

# Up to this many utterances, every audio header is read and every audio file watched for changes.
# Beyond it, a sample decides whether the stated lengths can be trusted.
EXHAUSTIVE_LIMIT = 20_000
_SAMPLE = 1000
_FAULTY_SHARE = 0.002
_LONGEST_BELIEVED_SECONDS = 4 * 3600  # A longer stated length is checked against its audio.


def measure(records: Records, stated: ndarray, is_unreadable: ndarray, source: Source) -> ndarray:
    """Return each utterance's seconds, from the audio header if the stated length is in doubt."""
    seconds = stated.copy()
    done = np.zeros(len(records), bool)
    cut: list[int] = []

    def probe(position: int) -> float | AudioError:
        where = records[position].audio
        if isinstance(extent := try_probe(where), AudioError):
            return extent
        if where.kind == "head" and not extent.is_whole:
            cut.append(position)
        return extent.seconds

    def probe_all(chosen: ndarray) -> int:
        positions = (chosen & ~done).nonzero()[0]
        results = list(parallel_map(probe, positions, len(positions), "Reading audio headers"))
        for pause in RETRY_SECONDS:
            if retried := [index for index, result in enumerate(results) if _is_transient(result)]:
                time.sleep(pause)
            for index in retried:
                results[index] = probe(positions[index])
        for position, result in zip(positions, results):
            if isinstance(result, AudioError):
                utterance = records[position]
                source.reject(utterance.origin, str(result), result.kind)
                source.watch_faulty(utterance.audio.source)
                source.reusable &= utterance.audio.kind != "command"  # It may work next time.
            seconds[position] = math.nan if isinstance(result, AudioError) else result
        done[positions] = True
        return int((abs(seconds - stated) > TOLERANCE_SECONDS + 0.01 * stated).sum())

    sample = np.zeros_like(done)
    sample[:: 1 if len(records) <= EXHAUSTIVE_LIMIT else len(records) // _SAMPLE] = True
    for position in sample.nonzero()[0].tolist():
        source.depends_on(Path(records[position].audio.source))
    if probe_all(sample):
        wrong = probe_all(~done)
        source.note(f"{wrong:,} stated durations differ from the audio's own, which are used.")
    elif np.isnan(seconds[sample]).sum() > _FAULTY_SHARE * sample.sum():
        probe_all(~done)  # Otherwise training would take so many failures for an outage.
    plausible = (stated > 0) & (stated <= _LONGEST_BELIEVED_SECONDS)
    probe_all(~plausible | is_unreadable)
    if cut:
        source.note(
            f"{len(cut):,} of the {done.sum():,} files checked are longer than their duration, "
            f"such as that of {records[min(cut)].origin}, and are cut there as NeMo does. "
            "data.duration_cuts=false reads them whole, or in a list with offsets, "
            'data.columns.offset="".'
        )
    return seconds


def _is_transient(result: float | AudioError) -> bool:
    return isinstance(result, AudioError) and result.is_absent and result.kind != "missing audio"
