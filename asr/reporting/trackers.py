"""Mirror `metrics.jsonl` in TensorBoard and in Weights & Biases."""

import os
import queue
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path

from asr.config import Config
from asr.config.schema import SCORES
from asr.reporting import Record
from asr.support.files import as_json, read_json, write_atomically
from asr.support.imports import import_extra
from asr.support.log import log
from asr.text.counts import ErrorCounts

_CLOSING_SECONDS = 60
_COUNTS = ErrorCounts().summary().keys() - set(SCORES)
# The order of the records that share an update.
_EVENTS = ("step", "validation", "epoch", "test")


def open_trackers(config: Config, tensorboard: Path, wandb: Path) -> list["Tracker"]:
    trackers: list[Tracker] = []
    if config.log.tensorboard:
        trackers.append(TensorBoard(tensorboard, config))
    if config.log.wandb:
        trackers.append(WeightsAndBiases(wandb, config))
    return trackers


def scalars(record: Record) -> Iterator[tuple[str, float]]:
    """Yield a record's numbers under names such as `validation/wer`."""
    event = record["event"]
    groups = {
        "step" if event == "step" else "train": record.get("train"),
        "validation": record.get("validation"),
        **{f"validation_{k}": v for k, v in record.get("other_validation", {}).items()},
        **{f"test_{name}": scores for name, scores in record.get("test", {}).items()},
        "timing_ms": record.get("timing_ms"),
    }
    for group, values in groups.items():
        for name, value in (values or {}).items():
            if isinstance(value, dict):  # The normalised scores.
                yield from ((f"{group}/{name}_{rate}", value[rate]) for rate in ("cer", "wer"))
            elif value is not None and name not in _COUNTS:
                yield f"{group}/{name}", value
    if event in ("step", "epoch"):
        yield f"{'step' if event == 'step' else 'train'}/learning_rate", record["learning_rate"]
    if event == "epoch":
        yield "train/audio_seconds_per_second", record["audio_seconds_per_second"]


class Tracker:
    """Sends records from its own thread, so that neither an error nor a hang stops training."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.folder, self.config = folder, config
        self._records: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="tracker", daemon=True)

    def start(self, history: list[Record]) -> None:
        """Start with `history`, the run's records up to the checkpoint that it continues from."""
        for record in history:
            self.add(record)
        self._thread.start()

    def add(self, record: Record) -> None:
        self._records.put(record)

    def close(self) -> None:
        self._records.put(None)
        if self._thread.is_alive():
            self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            log.warning(f"{type(self).__name__} did not finish in time. metrics.jsonl is whole.")

    def mirror(self, records: Iterator[Record]) -> None:
        raise NotImplementedError

    def _work(self) -> None:
        try:
            self.folder.mkdir(exist_ok=True)
            self.mirror(iter(self._records.get, None))
        except Exception as error:
            name = type(self).__name__
            log.warning(f"{name} failed, and training goes on without it: {error}")


class TensorBoard(Tracker):
    """Rewrites the whole history at each start, so that curves have no gap and no duplicate."""

    def mirror(self, records: Iterator[Record]) -> None:
        library = import_extra("torch.utils.tensorboard", "tensorboard", "log.tensorboard")
        for earlier in self.folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        with library.SummaryWriter(str(self.folder), purge_step=0) as writer:
            for record in records:
                step_and_time = record["updates"], record.get("time")
                for name, value in scalars(record):
                    writer.add_scalar(name, value, *step_and_time)
                if samples := record.get("samples"):
                    writer.add_text("samples", "\n\n".join(map(_indented, samples)), *step_and_time)
                writer.flush()


def _indented(sample: dict[str, str]) -> str:
    """Indent a sample, so that Markdown shows its transcripts as they are."""
    return "\n".join(f"    {key}: {' '.join(value.split())}" for key, value in sample.items())


class WeightsAndBiases(Tracker):
    """Sends only records later than those already sent, since the service cannot drop any."""

    def mirror(self, records: Iterator[Record]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # Nobody answers its prompt for a key. wandb.init does not pass this setting on.
        os.environ.setdefault("WANDB_LOGIN_TIMEOUT", "1")
        wandb, path = import_extra("wandb", "wandb", "log.wandb"), self.folder / "run.json"
        state: Record = {"version": 1, "id": secrets.token_hex(6), "sent": [-1, 0]}
        state = read_json(path) if path.exists() else state
        write_atomically(path, as_json(state))
        run = wandb.init(
            project=self.config.log.wandb,
            id=state["id"],
            name=self.folder.resolve().parent.name,
            resume="allow",
            dir=str(self.folder),
            config=self.config.model_dump(),
            settings=wandb.Settings(console="off", quiet=True),
        )
        with run:
            run.define_metric("*", step_metric="updates")
            for record in records:
                if (order := [record["updates"], _EVENTS.index(record["event"])]) <= state["sent"]:
                    continue
                values: Record = {"updates": record["updates"], **dict(scalars(record))}
                if samples := record.get("samples"):
                    rows = [list(sample.values()) for sample in samples]
                    values["samples"] = wandb.Table(list(samples[0]), rows)
                run.log(values)
                state["sent"] = order
                write_atomically(path, as_json(state))
