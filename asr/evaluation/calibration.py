"""Judge each word of a split right or wrong, to calibrate confidences and to measure them."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from asr.decoding.confidence import Calibration, Evidence, confidences, quality
from asr.evaluation.meters import Tally
from asr.text.mistakes import align
from asr.text.scripts import units_of


class JudgedWords(NamedTuple):
    evidence: ndarray
    is_right: ndarray

    @classmethod
    def of(cls, tally: Tally) -> "JudgedWords":
        rows = tally.transcripts
        pairs = (pair for row in rows for pair in align(row.reference, row.hypothesis, units_of))
        is_right = np.array([said == heard for said, heard in pairs if heard is not None], bool)
        evidence = [row.evidence.ravel() for row in rows if row.evidence is not None]
        table = np.concatenate([np.empty(0, np.float32), *evidence])
        return cls(table.reshape(-1, len(Evidence._fields)), is_right)

    def measure(self, calibration: Calibration) -> dict[str, Any]:
        return {
            "words": len(self.is_right),
            "wrong": int((~self.is_right).sum()),
            **quality(confidences(self.evidence, calibration), self.is_right),
            "uncalibrated": quality(confidences(self.evidence, None), self.is_right),
        }
