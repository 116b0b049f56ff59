"""A split's path scores in a temporary file, to be searched many times without filling memory."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from asr.data.batching.examples import Example
from asr.decoding.decoder import UtteranceScores
from asr.evaluation.scoring import Scorer
from asr.inference.route import Decoded
from asr.inference.window_encoder import Wanted
from asr.support.files import writing
from asr.system.system import System

_ADVICE = "Set TMPDIR to a folder that you can write to."


class SpooledUtterance(NamedTuple):
    id: str
    reference: str
    offsets: list[int]  # Where each of its passages starts in the file.


class Spool(contextlib.AbstractContextManager["Spool"]):
    """This rank's share. The file has no name, so nothing else can write what is unpickled."""

    def __init__(self) -> None:
        self.utterances: list[SpooledUtterance] = []
        self._folder = Path(tempfile.gettempdir())
        with writing(self._folder, advice=_ADVICE):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def fill(self, system: System, scorer: Scorer, split: str) -> None:
        task = f"Running {split}"
        scorer.decode(system, scorer.plan(split), self._add, task, wanted=Wanted(scores=True))

    def _add(self, example: Example, decoded: Decoded) -> None:
        offsets = []
        for passage in decoded:
            offsets.append(self._file.tell())
            with writing(self._folder, _ADVICE, _ADVICE):
                pickle.dump(passage.scores, self._file)
                self._file.flush()
        self.utterances.append(SpooledUtterance(example.id, example.reference, offsets))

    def passages(self) -> Iterator[tuple[UtteranceScores, str]]:
        """The scores of all utterances' passages in order, each with its utterance's id."""
        for utterance in self.utterances:
            for offset in utterance.offsets:
                self._file.seek(offset)
                yield pickle.load(self._file), utterance.id

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # A full disk has been reported.
            self._file.close()
