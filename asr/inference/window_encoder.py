"""Run windows through a model, in batches of few shapes."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy import ndarray

from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.data.batching.shapes import bucket_steps
from asr.data.features.frontend import Stage
from asr.decoding.decoder import UtteranceScores, best_paths
from asr.distributed import memory
from asr.distributed.device import HostCopy, using_tf32
from asr.inference.passage import Passage
from asr.support.errors import RunError
from asr.system.system import System

# A GPU needs large batches. A CPU is fastest while a batch's activations stay in its caches.
_BATCH_SECONDS = {"cuda": 600.0, "cpu": 24.0}


@dataclass(frozen=True)
class BatchLimits:
    """Limits of the user's on one pass, beside the device's own."""

    rows: int | None = None
    seconds: float | None = None


class Row(NamedTuple):
    """A window as the model takes it."""

    example: Example
    stage: Stage
    first_frame: int
    end_seconds: float
    has_target: bool = False


class Loss(NamedTuple):
    fits: bool  # Whether the target fits the frames.
    total: float
    terms: dict[str, float]  # Empty if the loss has a single term.


class EncodedRow(NamedTuple):
    passage: Passage
    loss: Loss | None
    emissions: ndarray | None


class Wanted(NamedTuple):
    """What is copied to the host, beside each frame's best class and its probability."""

    scores: bool = False
    emissions: bool = False


class WindowEncoder:
    """A window's padding depends only on its own length, so that its batch changes no rounding."""

    def __init__(self, system: System, limits: BatchLimits) -> None:
        self._system, self._frame_seconds = system, system.frame_seconds()
        self._most_rows = limits.rows or math.inf
        usual = _BATCH_SECONDS.get(system.device.type, _BATCH_SECONDS["cuda"])
        self._most_seconds = min(usual, limits.seconds or math.inf)

    def start(
        self, rows: Sequence[Row], wanted: Wanted, before_batch: Callable[[], None]
    ) -> Callable[[], list[EncodedRow]]:
        """Queue the passes. The function returned waits for the device, and gives the results."""
        # Autocast keeps the weights that it has converted until its outermost block ends.
        with torch.autocast(self._system.device.type, enabled=False):
            pending = list(self._passes(rows, wanted, before_batch))

        def results() -> list[EncodedRow]:
            done = {n: row for numbers, finish in pending for n, row in zip(numbers, finish())}
            return [done[number] for number in range(len(rows))]

        return results

    def _passes(
        self, rows: Sequence[Row], wanted: Wanted, before_batch: Callable[[], None]
    ) -> Iterator[tuple[list[int], Callable[[], Iterator[EncodedRow]]]]:
        buckets = collections.defaultdict(list)
        for number, row in enumerate(rows):
            step = self._system.frontend.step_frames(row.stage)
            steps = bucket_steps(-(-row.example.num_frames // step))
            buckets[steps, steps * step, row.stage.value, row.has_target].append(number)
        for (steps, frames, *_), numbers in sorted(buckets.items(), reverse=True):
            row_seconds = steps * self._system.frontend.step_seconds
            while numbers:
                before_batch()
                count = self._num_rows(len(numbers), row_seconds)
                try:
                    finish = self._pass(
                        [rows[number] for number in numbers[:count]], frames, wanted
                    )
                except (RuntimeError, MemoryError) as error:
                    self._shrink_batches(error, count, row_seconds)
                else:
                    yield numbers[:count], finish
                    numbers = numbers[count:]

    def _num_rows(self, waiting: int, row_seconds: float) -> int:
        count = max(int(min(waiting, self._most_rows, self._most_seconds / row_seconds)), 1)
        # A CPU generates code for each shape, and gains nothing from filler rows.
        return 1 << count.bit_length() - 1 if self._system.device.type == "cpu" else count

    def _shrink_batches(self, error: BaseException, num_rows: int, row_seconds: float) -> None:
        if not memory.is_out_of_memory(error):
            raise error
        if num_rows == 1:
            raise RunError(
                f"Out of memory on one window of {row_seconds:.1f} s. Free memory on the device, "
                "or lower --window_seconds."
            ) from None
        self._most_seconds = num_rows * row_seconds / 2

    @torch.no_grad()
    def _pass(
        self, rows: list[Row], num_frames: int, wanted: Wanted
    ) -> Callable[[], Iterator[EncodedRow]]:
        system, criterion = self._system, self._system.criterion
        examples, stage = [row.example for row in rows], rows[0].stage
        batch = Batch(examples, system.frontend, stage, rounded=True, least_frames=num_frames)
        lengths, fits, terms = system.output_lengths(batch), [], {}
        if rows[0].has_target:
            batch.packed = system.pack(batch)
            fits = batch.packed.fits.tolist()
        if system.device.type == "cuda":
            batch = batch.pin_memory()
        with using_tf32(system.tf32):
            batch = batch.to(system.device)
            features = batch.features(system.frontend, system.device)
            with system.autocast():
                weighted = system.emit(batch, features)
            if fits:
                terms = {f"loss/{k}": v for k, v in system.loss_terms(batch, weighted).items()}
            emissions = weighted["final"][1][: len(rows)]
            on_device = lengths.to(system.device, non_blocking=True)
            scores, transitions = criterion.path_scores(emissions, on_device)
            paths = best_paths(criterion, emissions, lengths).long().clamp(0, scores.shape[2] - 1)
        on_path = scores.gather(2, paths[..., None])[..., 0] - scores.logsumexp(2)
        tensors = {"paths": paths, "on_path": on_path, **terms}
        if wanted.scores:
            tensors |= {"scores": scores} | ({} if transitions is None else {"moves": transitions})
        if wanted.emissions:
            tensors["emissions"] = emissions.float()
        return functools.partial(self._results, rows, lengths.tolist(), fits, HostCopy(**tensors))

    def _results(
        self, rows: list[Row], lengths: list[int], fits: list[bool], copy: HostCopy
    ) -> Iterator[EncodedRow]:
        arrays = copy.get()
        terms = {k.removeprefix("loss/"): v for k, v in arrays.items() if k.startswith("loss/")}
        for number, (row, length) in enumerate(zip(rows, lengths)):
            frames, scores, loss = (number, slice(length)), None, None
            if "scores" in arrays:
                scores = UtteranceScores(arrays["scores"][frames], arrays.get("moves"))
            if row.has_target:
                values = {name: float(term[number]) for name, term in terms.items()}
                loss = Loss(fits[number], sum(values.values()), values if len(values) > 1 else {})
            place = row.first_frame, self._frame_seconds, row.end_seconds
            passage = Passage(*place, arrays["paths"][frames], arrays["on_path"][frames], scores)
            emissions = arrays["emissions"][frames] if "emissions" in arrays else None
            yield EncodedRow(passage, loss, emissions)
