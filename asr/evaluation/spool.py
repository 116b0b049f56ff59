"""A split's path scores in a temporary file, to be searched many times without filling memory."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asr.decoding.decoder import UtteranceScores, path_scores
from asr.evaluation.scoring import Scorer
from asr.support.files import writing
from asr.system.system import System

_ADVICE = "Set TMPDIR to a folder that you can write to."


class SpooledBatch(NamedTuple):
    ids: list[str]
    references: list[str]
    utterances: list[UtteranceScores]


class Spool(contextlib.AbstractContextManager["Spool"]):
    """This rank's share. The file has no name, so nothing else can write what is unpickled."""

    def __init__(self) -> None:
        self._folder, self._size = Path(tempfile.gettempdir()), 0
        with writing(self._folder, advice=_ADVICE):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def fill(self, system: System, scorer: Scorer, split: str) -> None:
        for batch, output in scorer.passes(system, scorer.plan(split), f"Running {split}"):
            scores = path_scores(system.criterion, output.emissions, batch.packed.num_frames)
            with writing(self._folder, _ADVICE, _ADVICE):
                pickle.dump(SpooledBatch(batch.ids, batch.references, scores), self._file)
                self._file.flush()
            self._size += 1

    def __iter__(self) -> Iterator[SpooledBatch]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._size))

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # A full disk has been reported.
            self._file.close()
