"""The one route from audio to decoded passages, which every command and validation takes.

1. Worker threads decode each recording, and cut it into overlapping windows.
2. The windows of many recordings fill a pool, which the model runs in batches.
3. A review drops the words that the model has invented. Where it shows that long pauses or loud
   speech have misled the model, the parts of that window are run again, each by itself.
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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from asr.decoding.beam import BeamSearch
from asr.decoding.hypothesis import Passage
from asr.decoding.words import WordFinder
from asr.inference.review import Review, join_frame, mean_confidence
from asr.inference.sources import Clip, ReadyWindow, WindowCutter, WindowSource
from asr.inference.vad import Silero
from asr.inference.window_encoder import BatchLimits, EncodedRow, WindowEncoder
from asr.support.errors import InputError
from asr.support.parallel import read_ahead
from asr.tasks.task import Task, Wanted

_POOL_SECONDS_ON_CPU, _POOL_SECONDS_ON_GPU = 240.0, 2400.0
_LEAST_SECONDS = 1.0  # What a window counts for in a pool, however short it is.


@dataclass(frozen=True)
class InferenceOptions:
    """The flags that the commands share which run a trained model over audio."""

    load_last: bool = False
    beam: bool | None = None  # None leaves it to the run.
    hotwords: Path | None = None
    window_seconds: float | None = None
    vad: str | None = None
    output: Path | None = None
    overwrite: bool = False
    inputs: Sequence[str | Path] = ()  # The files that the command line names.


class _End(NamedTuple):
    """Follows the last window of each recording."""

    error: InputError | None = None
    whole: EncodedRow | None = None
    frames: tuple[int, int] = (0, sys.maxsize)


class _Named(NamedTuple):
    window: ReadyWindow
    id: str | None


class _Check(NamedTuple):
    """A clip's first pass, its review, and the parts that are run again."""

    row: EncodedRow
    review: Review | None
    parts: list[Clip]


class _Reviewed(NamedTuple):
    window: ReadyWindow
    id: str | None
    passages: list[Passage]
    whole: EncodedRow | None


class _Joined(NamedTuple):
    passage: Passage
    id: str | None


class Decoded(Iterator[Passage]):
    """One recording's passages in order. Iterating raises `InputError` if it cannot be read.

    Afterwards, `whole` is the model's first pass over the recording if that fitted one window, and
    `frames` is the range that the passages were taken from, which for a part ends at its joins.
    """

    def __init__(self, first: Passage | _End, rest: Iterator[Passage | _End]) -> None:
        self._next: Passage | _End | None = first
        self._rest, self._has_ended = rest, False
        _, self.whole, self.frames = _End()

    def __next__(self) -> Passage:
        if self._has_ended:
            raise StopIteration
        item, self._next = next(self._rest) if self._next is None else self._next, None
        if isinstance(item, Passage):
            return item
        self._has_ended, self.whole, self.frames = True, item.whole, item.frames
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
        is_cpu = task.device.type == "cpu"
        self._pool_seconds = _POOL_SECONDS_ON_CPU if is_cpu else _POOL_SECONDS_ON_GPU

    def run(
        self,
        sources: Iterable[WindowSource],
        num_workers: int,
        beam: BeamSearch | None = None,
        wanted: Wanted | None = None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> Generator[Decoded, None, None]:
        """Decode each source in turn. `heartbeat` is called often, and may raise to cancel."""
        wanted = (wanted or Wanted())._replace(scores=bool(beam or (wanted and wanted.scores)))
        encode = functools.partial(self._encoder.start, wanted=wanted, before_batch=heartbeat)
        tasks = ((_named(source), max(source.seconds, _LEAST_SECONDS)) for source in sources)
        with contextlib.closing(
            read_ahead(tasks, _seconds_of, 2 * self._pool_seconds, num_workers)
        ) as windows:
            pools = self._joined(self._reviewed(self._pools(windows), encode))
            items = (item for pool in pools for item in _searched(pool, beam, heartbeat))
            for first in items:
                yield (decoded := Decoded(first, items))
                with contextlib.suppress(InputError):  # The caller may have left some passages.
                    collections.deque(decoded, maxlen=0)

    def _pools(self, windows: Iterable[_Named | _End]) -> Iterator[list[_Named | _End]]:
        pool, seconds = [], 0.0
        for item in windows:
            pool.append(item)
            if (seconds := seconds + _seconds_of(item)) >= self._pool_seconds:
                yield pool
                pool, seconds = [], 0.0
        yield pool

    def _reviewed(
        self,
        pools: Iterable[list[_Named | _End]],
        encode: Callable[..., Callable[[], list[EncodedRow]]],
    ) -> Iterator[list[_Reviewed | _End]]:
        running: collections.deque[Callable[[], list[_Reviewed | _End]]] = collections.deque()
        for pool in pools:
            clips = [
                clip for item in pool if isinstance(item, _Named) for clip in item.window.clips
            ]
            results = encode([clip.row for clip in clips])
            running.append(functools.partial(self._review, pool, results, encode))
            if len(running) > 1:
                yield running.popleft()()
        yield running.popleft()()

    def _review(
        self,
        pool: list[_Named | _End],
        results: Callable[[], list[EncodedRow]],
        encode: Callable[..., Callable[[], list[EncodedRow]]],
    ) -> list[_Reviewed | _End]:
        first_pass = iter(results())
        checks = [
            self._check(clip, next(first_pass), item.window.is_whole)
            for item in pool
            if isinstance(item, _Named)
            for clip in item.window.clips
        ]
        second_pass = iter(encode([part.row for check in checks for part in check.parts])())
        reviewed: list[_Reviewed | _End] = []
        remaining = iter(checks)
        for item in pool:
            if isinstance(item, _End):
                reviewed.append(item)
                continue
            own = list(itertools.islice(remaining, len(item.window.clips)))
            passages = [passage for check in own for passage in self._surer(check, second_pass)]
            whole = own[0].row if own and item.window.is_whole else None
            reviewed.append(_Reviewed(*item, passages, whole))
        return reviewed

    def _check(self, clip: Clip, row: EncodedRow, is_whole: bool) -> _Check:
        if not clip.sound:
            return _Check(row, None, [])
        review = Review(row.passage, clip.sound, self._find_words)
        # A short recording keeps its pauses, as the training utterances did.
        spans = review.parts_to_repeat(cuts_at_pauses=not is_whole)
        parts = [part for span in spans if (part := self.cutter.part(clip, *span))]
        return _Check(row, review, parts)

    def _surer(self, check: _Check, second_pass: Iterator[EncodedRow]) -> list[Passage]:
        """The passages of the clip's first pass, or of its parts if the model is surer of those."""
        if not check.review:
            return [check.row.passage]
        rows = zip(check.parts, second_pass)
        parts = [Review(row.passage, c.sound, self._find_words) for c, row in rows if c.sound]
        reviews = max([check.review], parts, key=mean_confidence)
        return [passage for review in reviews for passage in review.passages()]

    def _joined(self, pools: Iterable[list[_Reviewed | _End]]) -> Iterator[list[_Joined | _End]]:
        """A window waits for the next one, which decides where it ends."""
        waiting: _Reviewed | None = None
        ending: _End | None = None  # As it would be if the recording ended here.
        start = 0  # The first frame that is taken from the waiting window.
        for pool in pools:
            joined: list[_Joined | _End] = []
            for item in pool:
                end = sys.maxsize
                if waiting and isinstance(item, _Reviewed):
                    first = item.window.first_frame
                    overlap = range(first, first + self.cutter.grid.overlap_frames)
                    end = join_frame(waiting.passages, item.passages, overlap, self._find_words)
                if waiting and not waiting.window.is_context:
                    parts = (passage.between(start, end) for passage in waiting.passages)
                    joined += [_Joined(part, waiting.id) for part in parts if len(part)]
                    ending = _End(None, waiting.whole, (ending.frames[0] if ending else start, end))
                if isinstance(item, _End):
                    joined.append(ending._replace(error=item.error) if ending else item)
                    waiting, ending = None, None
                else:
                    waiting, start = item, end if waiting else 0
            yield joined


def _named(source: WindowSource) -> Generator[_Named | _End, None, None]:
    try:
        with contextlib.closing(source.windows) as windows:
            for window in windows:
                yield _Named(window, source.id)
    except InputError as error:
        yield _End(error)
    else:
        yield _End()


def _seconds_of(item: _Named | _End) -> float:
    if isinstance(item, _End):
        return _LEAST_SECONDS if item.error else 0.0
    return max(sum(clip.row.example.seconds for clip in item.window.clips), _LEAST_SECONDS)


def _searched(
    pool: list[_Joined | _End], beam: BeamSearch | None, heartbeat: Callable[[], None]
) -> Iterator[Passage | _End]:
    joined = [item for item in pool if isinstance(item, _Joined)]
    greedy = [item.passage.hypothesis for item in joined]
    results = beam.improve(greedy, [item.id for item in joined]) if beam else None
    for item in pool:
        if isinstance(item, _End):
            yield item
        elif results:
            heartbeat()
            yield replace(item.passage, hypothesis=next(results))
        else:
            yield item.passage
