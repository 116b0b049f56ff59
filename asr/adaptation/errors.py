"""Keep each utterance's errors without case and punctuation, so that any two systems compare."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from rapidfuzz.distance import Levenshtein

from asr.data.corpus import identity
from asr.data.dataset import Data
from asr.evaluation.meters import Tally
from asr.text.mistakes import SPLITTERS
from asr.text.normalised import normaliser_for
from asr.text.significance import Difference, paired_bootstrap, standard_errors_gained


class Scored(NamedTuple):
    """One system's result on some speech, in values that JSON can hold."""

    scores: dict[str, Any]  # As in an evaluation's summary.
    # By utterance: its `speaker`, and the errors and the reference's length for `wer` and `cer`.
    rows: dict[str, dict[str, Any]]
    seconds: float  # The time that scoring took, without loading the model.

    @classmethod
    def of(
        cls,
        data: Data,
        split: str,
        tally: Tally,
        scores: dict[str, Any],
        language: str | None,
        seconds: float,
    ) -> Self:
        apply, rows = normaliser_for(language).apply, {}
        corpus = data.splits.without_repeats(data.splits.usable(split), split)
        for position, name, reference, hypothesis, *_ in tally.transcripts:
            row: dict[str, Any] = {"speaker": corpus[position].speaker}
            for rate, units in SPLITTERS.items():
                said, heard = units(apply(reference)), units(apply(hypothesis))
                row[rate] = [Levenshtein.distance(said, heard), len(said)]
            rows[f"{name} {identity.as_text(corpus.identity_of(position))}"] = row
        return cls(scores, rows, seconds)

    def rate(self, rate: str, *others: "Scored") -> float:
        """Return an error rate in percent, on the utterances that the `others` have too."""
        errors, lengths = zip(*self._counts(rate, shared_by(self, *others)), (0, 0))
        return 100 * sum(errors) / max(sum(lengths), 1)

    def lead_over(self, other: "Scored", rate: str) -> float:
        """Say by how many standard errors this is the better one."""
        return standard_errors_gained(*self._paired_errors(other, rate))

    def difference_from(self, other: "Scored", rate: str) -> Difference:
        names = shared_by(self, other)
        lengths = [length for _, length in other._counts(rate, names)]
        speakers = [self.rows[name]["speaker"] for name in names]
        return paired_bootstrap(*self._paired_errors(other, rate), lengths, speakers)

    def _paired_errors(self, other: "Scored", rate: str) -> tuple[list[int], list[int]]:
        names = shared_by(self, other)
        theirs, ours = ([n for n, _ in side._counts(rate, names)] for side in (other, self))
        return theirs, ours

    def _counts(self, rate: str, names: Iterable[str]) -> list[list[int]]:
        return [self.rows[name][rate] for name in names]


def shared_by(first: Scored, *others: Scored) -> list[str]:
    return [name for name in first.rows if all(name in other.rows for other in others)]
