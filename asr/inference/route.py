"""Turn audio into decoded passages, by the one route that all commands and validation take.

1. Worker threads decode each recording, and cut it into overlapping windows.
2. The windows of many recordings fill a pool, which the model runs in batches.
3. A review drops the words that the model has invented. Where it shows that long pauses or loud
   speech have misled the model, the parts of that window are run again, each by itself. An
   attention decoder's text is proofread instead, for loops and for passages that it left out.
   A published transducer's gets both.
4. Each window is joined to the next in a pause.
5. A beam, if there is one, searches each passage.

The device runs one pool while the host reviews the pool before it.
"""

import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from asr.decoding.hypothesis import Passage
from asr.decoding.search import BeamSearch
from asr.decoding.words import WordFinder
from asr.inference.proofreading import Draft, Proofreader
from asr.inference.review import Review, join_frame, mean_confidence
from asr.inference.sources import ReadyWindow, WindowCutter, WindowSource
from asr.inference.vad import Silero
from asr.inference.window_encoder import BatchLimits, EncodedRow, PendingRows, Row, WindowEncoder
from asr.support.errors import InputError
from asr.support.parallel import read_ahead
from asr.tasks.rnnt import TransducerTask
from asr.tasks.task import Task, Wanted

_POOL_SECONDS_ON_CPU, _POOL_SECONDS_ON_GPU = 240.0, 2400.0
_WATCHED_SHARE = 1 / 8
_LEAST_SECONDS = 1.0  # A shorter window counts as this long in a pool.
_LEAST_SHARE = 0.25  # If the model pads its inputs to one length, each counts as this share of it.


@dataclass(frozen=True)
class InferenceOptions:
    """These flags are shared by the commands that run a trained model over audio."""

    load_last: bool = False
    beam: bool | None = None  # None leaves it to the run.
    hotwords: Path | None = None
    window_seconds: float | None = None
    vad: str | None = None
    output: Path | None = None
    overwrite: bool = False
    inputs: Sequence[str | Path] = ()  # The files that the command line names.


class _End(NamedTuple):
    """This marker follows the last window of each recording."""

    error: InputError | None = None
    whole: EncodedRow | None = None
    frames: tuple[int, int] = (0, sys.maxsize)
    seconds: float = 0.0


@dataclass
class _Work:
    """One window on its way through the route. The review fills in its results."""

    window: ReadyWindow
    id: str | None
    is_excerpt: bool
    passages: list[Passage] = field(default_factory=list)
    whole: EncodedRow | None = None  # The first pass, if the window is all of its recording.


_Pool = list[_Work | _End]
_Encode = Callable[[list[Row]], PendingRows]


class Decoded(Iterator[Passage]):
    """Yields one recording's passages in order, or raises `InputError` if it cannot be read.

    Afterwards, `whole` is the model's first pass over the recording if that fitted one window, and
    `frames` is the range that the passages were taken from, which for a part ends at its joins.
    `seconds` is where the audio ends.
    """

    def __init__(self, items: Iterator[Passage | _End]) -> None:
        self._items = items
        _, self.whole, self.frames, self.seconds = _End()

    def __next__(self) -> Passage:
        if isinstance(item := next(self._items), Passage):
            return item
        self._items = iter(())
        _, self.whole, self.frames, self.seconds = item
        raise item.error or StopIteration


class Route:
    def __init__(
        self,
        task: Task,
        window_seconds: float,
        vad: Silero | None = None,
        limits: BatchLimits | None = None,
    ) -> None:
        self.cutter = WindowCutter(task, window_seconds, vad)
        self._encoder = WindowEncoder(task, limits or BatchLimits())
        self._find_words = WordFinder(task.tokenizer.tokens)
        self._proofreader = Proofreader(self.cutter, self._find_words)
        self._is_robust = task.model.is_robust
        self._skips_speech = self._is_robust and isinstance(task, TransducerTask)
        is_cpu = task.device.type == "cpu"
        self._pool_seconds = _POOL_SECONDS_ON_CPU if is_cpu else _POOL_SECONDS_ON_GPU
        padded_seconds = task.frontend.window_seconds or 0
        self._least_seconds = max(_LEAST_SECONDS, _LEAST_SHARE * padded_seconds)

    def run(
        self,
        sources: Iterable[WindowSource],
        num_workers: int,
        beam: BeamSearch | None = None,
        wanted: Wanted | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        is_watched: bool = False,
    ) -> Generator[Decoded, None, None]:
        """Decode each source in turn. `heartbeat` is called often, and may raise to cancel.

        If someone watches the words arrive, the pools are small, so that the first come soon.
        """
        pool_seconds = self._pool_seconds * (_WATCHED_SHARE if is_watched else 1)
        wanted = wanted or Wanted(search=bool(beam), beam=beam)
        encode = functools.partial(self._encoder.start, wanted=wanted, before_batch=heartbeat)
        readers = ((_read(source), max(source.seconds, self._least_seconds)) for source in sources)
        windows = read_ahead(readers, self._seconds_of, 2 * pool_seconds, num_workers)
        with contextlib.closing(windows):
            pools = self._joined(self._reviewed(self._pools(windows, pool_seconds), encode))
            items = (item for pool in pools for item in _searched(pool, beam, heartbeat))
            for first in items:
                yield (decoded := Decoded(itertools.chain([first], items)))
                with contextlib.suppress(InputError):  # The caller may have left some passages.
                    collections.deque(decoded, maxlen=0)

    def _seconds_of(self, item: _Work | _End) -> float:
        if isinstance(item, _End):
            return _LEAST_SECONDS if item.error else 0.0
        return max(sum(clip.row.example.seconds for clip in item.window.clips), self._least_seconds)

    def _pools(self, windows: Iterable[_Work | _End], pool_seconds: float) -> Iterator[_Pool]:
        pool, seconds = [], 0.0
        for item in windows:
            pool.append(item)
            if (seconds := seconds + self._seconds_of(item)) >= pool_seconds:
                yield pool
                pool, seconds = [], 0.0
        yield pool

    def _reviewed(self, pools: Iterable[_Pool], encode: _Encode) -> Iterator[_Pool]:
        running: list[tuple[_Pool, PendingRows]] = []
        for pool in pools:
            rows = [clip.row for work in _work_in(pool) for clip in work.window.clips]
            running.append((pool, encode(rows)))
            if len(running) > 1:
                yield self._review(*running.pop(0), encode)
        yield self._review(*running.pop(0), encode)

    def _review(self, pool: _Pool, pending: PendingRows, encode: _Encode) -> _Pool:
        """Keep each clip's first pass, or a second pass over its parts if that is surer."""
        first_pass, checks, written = iter(pending()), [], []
        for work in _work_in(pool):
            for clip, row in zip(work.window.clips, first_pass):
                if work.window.is_whole and not work.whole:
                    work.whole = row
                if not clip.sound:
                    work.passages.append(row.passage)
                    continue
                if row.passage.hypothesis.writing:
                    written.append(Draft(clip, row.passage, work.passages, work.window.is_whole))
                    continue
                review = Review(row.passage, clip.sound, self._find_words)
                # A short recording keeps its pauses, as the training utterances did.
                is_whole = work.window.is_whole
                is_final = is_whole and self._is_robust
                spans = (
                    []
                    if is_final
                    else review.parts_to_repeat(cuts_at_pauses=not is_whole or work.is_excerpt)
                )
                parts = [part for span in spans if (part := self.cutter.part(clip, *span))]
                checks.append((work, clip, review, parts))

        second_pass = iter(encode([part.row for *_, parts in checks for part in parts])())
        for work, clip, review, parts in checks:
            rows = zip(parts, second_pass)
            repeats = [Review(row.passage, p.sound, self._find_words) for p, row in rows if p.sound]
            surer = max([review], repeats, key=mean_confidence)
            passages = [passage for each in surer for passage in each.passages()]
            if self._skips_speech:
                written.append(Draft(clip, review.passage, work.passages, reviewed=passages))
            else:
                work.passages += passages
        if written:
            self._proofreader.settle(written, lambda rows: encode(rows)())
        return pool

    def _joined(self, pools: Iterable[_Pool]) -> Iterator[_Pool]:
        """Trim each window to its joins. It waits for the next one, which decides where it ends."""
        waiting: _Work | None = None
        ending: _End | None = None  # The marker to use if the recording ends here.
        start = 0  # The first frame that is taken from the waiting window.
        for pool in pools:
            joined: _Pool = []
            for item in pool:
                end = sys.maxsize
                if waiting and isinstance(item, _Work) and item.window.join is not None:
                    end = item.window.join
                elif waiting and isinstance(item, _Work):
                    first = item.window.first_frame
                    overlap = range(first, first + self.cutter.grid.overlap_frames)
                    end = join_frame(waiting.passages, item.passages, overlap, self._find_words)
                if waiting and not waiting.window.is_context:
                    parts = (passage.between(start, end) for passage in waiting.passages)
                    joined.append(replace(waiting, passages=[part for part in parts if len(part)]))
                    frames = ending.frames[0] if ending else start, end
                    ending = _End(None, waiting.whole, frames, waiting.window.end_seconds)
                if isinstance(item, _End):
                    joined.append(ending._replace(error=item.error) if ending else item)
                    waiting, ending = None, None
                else:
                    waiting, start = item, end if waiting else 0
            yield joined


def _read(source: WindowSource) -> Generator[_Work | _End, None, None]:
    try:
        with contextlib.closing(source.windows) as windows:
            for window in windows:
                for example in (clip.row.example for clip in window.clips):
                    example.id, example.language = source.id or example.id, source.language
                yield _Work(window, source.id, source.is_excerpt)
    except InputError as error:
        yield _End(error)
    else:
        yield _End()


def _work_in(pool: _Pool) -> list[_Work]:
    return [item for item in pool if isinstance(item, _Work)]


def _searched(
    pool: _Pool, beam: BeamSearch | None, heartbeat: Callable[[], None]
) -> Iterator[Passage | _End]:
    greedy = [passage.hypothesis for work in _work_in(pool) for passage in work.passages]
    ids = [work.id for work in _work_in(pool) for _ in work.passages]
    results = beam.best_hypotheses(greedy, ids) if beam else None
    for item in pool:
        if isinstance(item, _End):
            yield item
        elif results:
            for passage in item.passages:
                heartbeat()
                yield replace(passage, hypothesis=next(results))
        else:
            yield from item.passages
