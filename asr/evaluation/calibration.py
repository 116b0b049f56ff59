"""Judge each word of a split right or wrong, to calibrate confidences and to measure them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from asr.criteria import Criterion
from asr.decoding.confidence import Calibration, Evidence, confidences, quality
from asr.decoding.decoder import Decoder, Hypothesis, Labels, path_scores
from asr.decoding.word_times import words_on
from asr.evaluation.meters import Tally
from asr.support.errors import InputError
from asr.text.mistakes import Splitter, align


@dataclass(frozen=True)
class WithEvidence:
    """A decoder whose best hypothesis comes with the evidence for its words."""

    decoder: Decoder
    criterion: Criterion
    labels: Labels
    split: Splitter

    def decode(
        self, emissions: Tensor, lengths: Tensor, ids: Sequence[str] = ()
    ) -> Iterator[list[Hypothesis]]:
        utterances = path_scores(self.criterion, emissions, lengths)
        for (best, *rest), scores in zip(self.decoder.decode(emissions, lengths, ids), utterances):
            words = words_on(best.path, scores.log_probabilities(), self.labels, split=self.split)
            if [word.text for word in words] != self.split(best.text):
                raise InputError(
                    "Confidences need a criterion whose best path spells its transcript, and this "
                    "one decodes otherwise. Use --beam, or leave --calibrate out."
                )
            rows = np.array([word.evidence for word in words], np.float32)
            yield [best._replace(evidence=rows.reshape(-1, len(Evidence._fields))), *rest]


class JudgedWords(NamedTuple):
    evidence: ndarray
    is_right: ndarray

    @classmethod
    def of(cls, tally: Tally, split: Splitter) -> "JudgedWords":
        rows = [row for row in tally.transcripts if row.nbest]
        pairs = (pair for row in rows for pair in align(row.reference, row.hypothesis, split))
        is_right = np.array([said == heard for said, heard in pairs if heard is not None], bool)
        none = np.empty((0, len(Evidence._fields)), np.float32)
        evidence = [found for row in rows if (found := row.nbest[0].evidence) is not None]
        return cls(np.concatenate([none, *evidence]), is_right)

    def measure(self, calibration: Calibration) -> dict[str, Any]:
        return {
            "words": len(self.is_right),
            "wrong": int((~self.is_right).sum()),
            **quality(confidences(self.evidence, calibration), self.is_right),
            "uncalibrated": quality(confidences(self.evidence, None), self.is_right),
        }
