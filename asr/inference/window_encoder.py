"""Run windows through a model, in batches of few shapes."""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from asr.data.batching.batch import Batch
from asr.data.batching.examples import Example
from asr.data.batching.plan import bucket_steps
from asr.data.features.frontend import Stage
from asr.decoding.hypothesis import Passage
from asr.distributed import memory
from asr.distributed.device import HostCopy, using_tf32, without_cudnn_attention
from asr.support.errors import RunError
from asr.tasks.task import Loss, StartDecoding, Task, Wanted

# A GPU needs large batches. A CPU is fastest while a batch's activations stay in its caches.
_BATCH_SECONDS = {"cuda": 600.0, "cpu": 24.0}
_UNPADDED_SECONDS = 64.0  # A model that skips padding is large, and its weights cost more to fetch.
_WINDOWS_ON_CPU = 8  # A decoder fetches its weights for each token, once for all rows of a batch.


class BatchLimits(NamedTuple):
    """The user sets these limits on one pass, in addition to the device's own."""

    rows: int | None = None
    seconds: float | None = None


class Row(NamedTuple):
    """A row of a batch holds one window's inputs, and its position in the recording."""

    example: Example
    stage: Stage
    first_frame: int
    end_seconds: float
    has_target: bool = False


class EncodedRow(NamedTuple):
    passage: Passage
    loss: Loss | None


PendingRows = Callable[[], list[EncodedRow]]  # Waits for the device, and returns the results.


class _SameRoundingInAnyBatch(TorchFunctionMode):
    """Make each linear layer's input contiguous, as a slice or a transpose of one row may be.

    For other inputs, PyTorch rounds the product before it adds the bias. In 16 bits, that is enough
    to change a doubtful word.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and args:
            args = args[0].contiguous(), *args[1:]
        return function(*args, **kwargs or {})


class WindowEncoder:
    """Pads each window by its own length alone, so that its batch changes no rounding.

    If the model skips padding, or pads all inputs alike, windows of any lengths share a batch.
    """

    def __init__(self, task: Task, limits: BatchLimits) -> None:
        self._task, self._frame_seconds = task, task.frame_seconds()
        self._most_rows = limits.rows or math.inf
        usual = _BATCH_SECONDS.get(task.device.type, _BATCH_SECONDS["cuda"])
        is_plain = task.device.type == "cpu" and task.dtype == torch.float32
        # A GPU chooses its matrix kernels by the batch's size in any case.
        needs_care = task.device.type == "cpu" and not is_plain
        self._rounding = _SameRoundingInAnyBatch if needs_care else contextlib.nullcontext
        self._window_seconds = task.frontend.window_seconds or 0
        self._mixes_lengths = bool(self._window_seconds) or (is_plain and task.model.runs_unpadded)
        if self._mixes_lengths and task.device.type == "cpu":
            usual = _WINDOWS_ON_CPU * self._window_seconds or _UNPADDED_SECONDS
        self._most_seconds = min(usual, limits.seconds or math.inf)

    def start(
        self, rows: Sequence[Row], wanted: Wanted, before_batch: Callable[[], None]
    ) -> PendingRows:
        """Queue the passes over these rows on the device."""
        buckets, passes = collections.defaultdict(list), []
        frontend, steps = self._task.frontend, list(map(self._padded_steps, rows))
        for number in sorted(range(len(rows)), key=lambda number: -steps[number]):
            size = 0 if self._mixes_lengths else steps[number]
            buckets[size, rows[number].stage, rows[number].has_target].append(number)
        decode = self._task.pool_decoder(wanted)
        # Autocast keeps the weights that it has converted until its outermost block ends.
        with torch.autocast(self._task.device.type, enabled=False):
            for (_, stage, _), waiting in buckets.items():
                while waiting:
                    before_batch()
                    row_seconds = self._window_seconds or steps[waiting[0]] * frontend.step_seconds
                    frames = steps[waiting[0]] * frontend.step_frames(stage)
                    taken = waiting[: self._num_rows(len(waiting), row_seconds)]
                    try:
                        passes.append((taken, self._pass([rows[n] for n in taken], frames, decode)))
                        waiting = waiting[len(taken) :]
                    except (RuntimeError, MemoryError) as error:
                        self._shrink_batches(error, len(taken), row_seconds)

        def results() -> list[EncodedRow]:
            done = {n: row for numbers, pending in passes for n, row in zip(numbers, pending())}
            return [done[number] for number in range(len(rows))]

        return results

    def _padded_steps(self, row: Row) -> int:
        steps = -(-row.example.num_frames // self._task.frontend.step_frames(row.stage))
        return steps if self._mixes_lengths else bucket_steps(steps)

    def _num_rows(self, waiting: int, row_seconds: float) -> int:
        count = max(int(min(waiting, self._most_rows, self._most_seconds / row_seconds)), 1)
        # A CPU generates code for each shape, and gains nothing from filler rows.
        is_rounded = self._task.device.type == "cpu" and not self._mixes_lengths
        return 1 << count.bit_length() - 1 if is_rounded else count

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
    def _pass(self, rows: list[Row], num_frames: int, decode: StartDecoding) -> PendingRows:
        task = self._task
        examples, stage = [row.example for row in rows], rows[0].stage
        rounded = not self._mixes_lengths
        batch = Batch(examples, task.frontend, stage, rounded, least_frames=num_frames)
        lengths, weights, losses = task.output_lengths(batch), [], None
        if rows[0].has_target:
            batch.packed = task.pack(batch)
            weights = batch.packed.weights
        if task.device.type == "cuda":
            batch = batch.pin_memory()
        with using_tf32(task.tf32), without_cudnn_attention():
            batch = batch.to(task.device)
            features = batch.features(task.frontend, task.device)
            with task.autocast():
                with self._rounding():
                    outputs = task.encode(batch, features)
                if weights:
                    losses = HostCopy(**task.loss_terms(batch, outputs))
                decoded = decode(outputs["final"][1][: len(rows)], lengths, examples)

        def results() -> list[EncodedRow]:
            terms, encoded = losses.get() if losses else {}, []
            for n, (row, length, hypothesis) in enumerate(zip(rows, lengths.tolist(), decoded())):
                loss = None
                if row.has_target:
                    parts = {name: float(term[n]) for name, term in terms.items()}
                    total = sum(parts.values())
                    loss = task.reported(Loss(total, parts if len(parts) > 1 else {}, weights[n]))
                span = row.first_frame, length, self._frame_seconds, row.end_seconds
                encoded.append(EncodedRow(Passage(hypothesis, *span), loss))
            return encoded

        return results
