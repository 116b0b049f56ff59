"""Score a split, in training and for `asr.evaluate`."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from asr.config import Config
from asr.data.dataset import Data
from asr.data.loader import plan_updates
from asr.engine.feeding import feed
from asr.engine.group import Group
from asr.engine.jobs import DataJob
from asr.engine.meters import Meter, Tally
from asr.engine.signals import Stopped, StopRequest
from asr.engine.step import explaining_memory
from asr.engine.system import System
from asr.engine.timers import Timers
from asr.engine.weights import load_weights, read_weights, serialise, weights_path
from asr.errors import shortlist
from asr.files import write_atomically, writing
from asr.reporting import lines
from asr.reporting.log import log
from asr.text import Preprocessor


@torch.no_grad()
def score_split(
    system: System, data: Data, config: Config, split: str, group: Group, stop: StopRequest
) -> Tally:
    """Every utterance is scored once, on one rank. All ranks get the counts."""
    meter, timers = Meter(system.criterion, data.hypothesis, training=False), Timers(group.device)
    updates = plan_updates(data, config.optim, split, None, group.rank, group.size)
    system.eval()
    with feed(updates, config.data, group) as loader:
        for batches in loader:
            votes = group.start_sum(stop.votes())
            for batch in batches:
                group.pulse.arrive()
                with explaining_memory(batch):
                    meter.add(batch, system(batch, timers), system.fits(batch))
            timers.reset()
            if number := stop.agreed(votes()):
                raise Stopped(number)
    system.train()
    tally = sum(group.all_gather(meter.take()), Tally())
    tally.transcripts.sort()
    return tally


def log_omissions(tally: Tally, split: str) -> None:
    if tally.too_long:
        log.warning(
            "%d %s targets are too long for their frames, so they count in CER and WER but not in "
            "the loss: %s.", len(tally.too_long), split, shortlist(sorted(tally.too_long), 20),
        )  # fmt: skip
    for error in sorted(tally.unreadable):
        log.warning("Scored as all wrong in the %s split: %s", split, error)


def as_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, with null for a number that is not finite."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False, indent=indent) + "\n"


class EvaluationJob(DataJob):
    def __init__(self, config: Config, folder: Path, split: str, best: bool) -> None:
        super().__init__(config)
        self.folder, self.split, self.best = folder, split, best
        # A split may be named by a file's path, which must not lead out of the run folder.
        self.output = folder / "eval" / (Path(split).name.strip(".") or "split")

    def open_data(self) -> Data:
        saved = Preprocessor.load(self.folder) if (self.folder / "text.json").exists() else None
        data = Data(self.config.data, self.config.seed, saved)
        data.examples(self.split)
        return data

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        if self.best and not weights_path(self.folder, best=True).exists():
            self.best = False
            log.info("%s has no best weights yet, so the last ones are scored.", self.folder)
        weights = read_weights(self.folder, self.best)
        self._system(weights)
        self.weights = serialise(weights).tobytes()  # A run in progress may replace the files.
        with writing(self.output):
            self.output.mkdir(parents=True, exist_ok=True)
        yield

    def run(self, group: Group, stop: StopRequest) -> None:
        weights = torch.load(io.BytesIO(self.weights), weights_only=True)
        system = self._system(weights).to(group.device)
        with group.watched():
            tally = score_split(system, self.data, self.config, self.split, group, stop)
        if group.rank:
            return
        log_omissions(tally, self.split)
        keys = ("id", "reference", "hypothesis")
        rows = "".join(as_json(dict(zip(keys, each[1:]))) for each in tally.transcripts)
        summary = tally.counts.summary() | {"skipped_entries": self.data.rejected(self.split)}
        with writing(self.output):
            write_atomically(self.output / "hypotheses.jsonl", rows)
            write_atomically(self.output / "summary.json", as_json(summary, indent=2))
        print(f"{self.split}: {lines.scores(tally.counts)}")
        print(f"The transcripts of {tally.counts.utterances:,} utterances are in {self.output}.")

    def _system(self, weights: dict[str, torch.Tensor]) -> System:
        system = System(self.config, self.data.preprocessor.num_tokens)
        load_weights(system, weights, weights_path(self.folder, best=self.best))
        return system
