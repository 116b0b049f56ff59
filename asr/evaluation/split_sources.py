"""A rank's share of a split as sources for the route, with training's rules for bad audio."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace

from asr.data.audio import AudioError
from asr.data.audio.parquet import RowGroups
from asr.data.batching.examples import CorpusExamples, Example, failed
from asr.data.batching.updates import Updates
from asr.inference.sources import Clip, ReadyWindow, WindowCutter, WindowSource
from asr.inference.window_encoder import Row
from asr.support.errors import InputError
from asr.system.feeding import checked


class Skipped(InputError):
    """An utterance cannot be read, and `data.on_error` says to go on."""


class SplitSources:
    def __init__(self, updates: Updates, cutter: WindowCutter, on_error: str) -> None:
        self._updates, self._cutter, self._on_error = updates, cutter, on_error
        numbers = range(len(updates))
        self.positions = [p for n in numbers for part in updates.positions(n) for p in part]
        # A worker puts each utterance's example here before it gives the first window.
        self.examples: dict[int, Example] = {}

    def __iter__(self) -> Iterator[WindowSource]:
        updates, examples, row_groups = self._updates, self._updates.examples, RowGroups()
        for number in range(len(updates)):
            request = updates.request(number, row_groups)
            for position in itertools.chain(*request.positions):
                name = (
                    examples.corpus[position].id if isinstance(examples, CorpusExamples) else None
                )
                windows = self._checked_windows(position, request.contents.get(position))
                yield WindowSource(windows, float(updates.seconds[position]), name)

    def _checked_windows(
        self, position: int, content: bytes | None
    ) -> Generator[ReadyWindow, None, None]:
        """After a failure, reading starts again and passes over the windows that were given."""
        windows, num_given = self._windows(position, content), 0

        def reload() -> ReadyWindow | None:
            nonlocal windows
            windows = self._windows(position, content)
            return next(itertools.islice(windows, num_given, None), None)

        def failures_of(_: object) -> list[Example]:
            return [example] if (example := self.examples[position]).error else []

        rules = reload, failures_of, self._updates.examples, self._on_error
        while window := checked(next(windows, None), *rules):
            yield window
            num_given += 1
        if error := self.examples[position].error:
            raise Skipped(error)

    def _windows(self, position: int, content: bytes | None) -> Iterator[ReadyWindow]:
        """They end early if the audio fails, and the example then has the error."""
        examples = self._updates.examples
        if not isinstance(examples, CorpusExamples):  # A dataset module's own features.
            self.examples[position] = example = examples.load(position, 0)
            if not example.error:
                yield ReadyWindow([Clip(Row(example, examples.stage, 0, example.seconds, True))])
            return
        utterance = examples.corpus[position]
        self.examples[position] = example = examples.labelled(position, utterance)
        try:
            for window in self._cutter.windows(utterance.audio, content=content):
                has_loss = window.is_whole and not self._cutter.vad
                yield _with_target(window, example, examples) if has_loss else window
        except AudioError as error:
            self.examples[position] = failed(example, utterance, error)


def _with_target(window: ReadyWindow, labelled: Example, examples: CorpusExamples) -> ReadyWindow:
    """Add the target for the loss, and take the inputs from the cache if it has them."""
    (clip,) = window.clips
    example = replace(clip.row.example, id=labelled.id, target=labelled.target)
    row = clip.row._replace(example=example, has_target=True)
    if examples.cache and (cached := examples.cache.get(labelled.position, 0)) is not None:
        example.inputs, example.num_frames = cached, len(cached)
        row = row._replace(stage=examples.stage)
    return window._replace(clips=[clip._replace(row=row)])
