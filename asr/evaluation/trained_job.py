"""What the jobs share that run a trained system over one split."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from asr.config import Config
from asr.config.data import CHOOSING_KEYS
from asr.config.load import differ_in
from asr.data.batching.shapes import window_seconds_for
from asr.data.corpus.splits import LostHoldout
from asr.data.dataset import Data
from asr.data.readers.source import MissingSplit
from asr.distributed.group import Group
from asr.distributed.jobs import DataJob
from asr.distributed.signals import StopRequest
from asr.evaluation.scoring import RouteSettings, Scorer, batch_limits
from asr.inference.cutting.silero import Silero
from asr.runs import lineage, training_text
from asr.runs.layout import config_path
from asr.runs.weights import fingerprint, load_weights, read_preferred, serialise
from asr.support.errors import InputError
from asr.support.log import log
from asr.system import components
from asr.system.config import load_config
from asr.system.feeding import DataFault
from asr.system.system import System
from asr.text import Preprocessor

_DATA_ADVICE = "To score all of another corpus, give it as --data."
_SPLIT_ADVICE = "Leave --split out to score all."


class RouteOptions(NamedTuple):
    """The flags of these names."""

    window_seconds: float | None = None
    vad: str | None = None


class TrainedJob(DataJob):
    def __init__(
        self, config: Config, folder: Path, split: str, is_new_corpus: bool, route: RouteOptions
    ) -> None:
        super().__init__(config.without_feature_cache())
        self._route = route
        self.folder, self.split, self.is_new_corpus = folder, split, is_new_corpus
        self.is_other_data = is_new_corpus or _is_other_data(config, folder, split)
        self._history = lineage.load(folder)

    def open_data(self) -> Data:
        saved = Preprocessor.load(self.folder) if (self.folder / "text.json").exists() else None
        if not saved and self.is_new_corpus and not self.config.data.tokens:
            raise InputError(
                f"{self.folder} does not store its tokens, and another corpus would give others. "
                "Set data.tokens to a file that lists them."
            )
        return components.open_data(self.config, saved, self._history)

    def open_splits(self, data: Data) -> None:
        data.examples(self.split)

    def open_scored_data(self) -> None:
        if self._route.vad:
            self.data.utterance_splits("--vad")
            Silero()  # A missing extra is reported before the ranks start.
        try:
            self.open_splits(self.data)
        except MissingSplit as error:
            advice = _SPLIT_ADVICE if self.is_new_corpus else _DATA_ADVICE
            raise InputError(f"{error} {advice}") from None
        except LostHoldout:
            if not self.is_other_data:
                raise
            # It is another corpus, with a holdout of its own.
            self._history, self._data = self._history._replace(holdout=None), None
            self.open_splits(self.data)
        if self.is_other_data and self.data.splits and self.data.splits.holdout.unit:
            log.info(_DATA_ADVICE)

    def inputs(self) -> Iterator[str | None]:
        """The files that the job has read."""
        yield from self.data.inputs()
        yield self.config.decode.lm

    def read_weights(self, best: bool) -> System:
        """Keep them for the ranks, since a run in progress may replace the files."""
        weights, self._origin = read_preferred(self.folder, best)
        self.weights_fingerprint = fingerprint(weights)
        self._weights = serialise(weights).tobytes()
        return self.system_with(weights)

    def system_with(self, weights: dict[str, torch.Tensor]) -> System:
        system = System(self.config, self.data.preprocessor)
        load_weights(system, weights, self._origin)
        return system

    def system_and_scorer(self, group: Group, stop: StopRequest) -> tuple[System, Scorer]:
        weights = torch.load(io.BytesIO(self._weights), weights_only=True)
        longest = training_text.load(self.folder).longest_seconds
        window_seconds = self._route.window_seconds or window_seconds_for(longest)
        limits = batch_limits(self.config, group.size)
        settings = RouteSettings(window_seconds, self._route.vad, limits)
        scorer = Scorer(self.config, self.data, group, stop, settings)
        return self.system_with(weights).place_on(group.device), scorer

    def run(self, group: Group, stop: StopRequest) -> None:
        try:
            self.score(group, stop)
        except DataFault as fault:
            raise fault.error from None

    def score(self, group: Group, stop: StopRequest) -> None:
        raise NotImplementedError


def _is_other_data(config: Config, run: Path, split: str) -> bool:
    if "/" in split:
        return True
    try:
        saved = load_config(config_path(run))
    except InputError:
        return False
    return differ_in(CHOOSING_KEYS, saved.data, config.data)
