"""Count errors in whole numbers, so that sums over ranks and batches are exact."""

from dataclasses import dataclass, field
from typing import Any

from rapidfuzz.distance import Levenshtein

_Terms = dict[str, list[float]]  # For each term of the loss, its total and how many it sums.


@dataclass
class ErrorCounts:
    utterances: int = 0
    words: int = 0
    word_errors: int = 0
    characters: int = 0
    character_errors: int = 0
    loss_total: float = 0.0
    loss_count: int = 0
    too_long: int = 0  # Targets that do not fit their frames, and so have no loss.
    unreadable: int = 0
    undecoded: int = 0  # Utterances of a task that does not decode while it trains.
    terms: _Terms = field(default_factory=dict)

    def add_transcript(self, reference: str, hypothesis: str) -> None:
        """Count the errors of a hypothesis. Both texts are words separated by single spaces."""
        words = reference.split()
        self.utterances += 1
        self.words += len(words)
        self.word_errors += Levenshtein.distance(words, hypothesis.split())
        self.characters += len(reference)
        self.character_errors += Levenshtein.distance(reference, hypothesis)

    def add_loss(self, loss: float, terms: dict[str, float], weight: int) -> None:
        """Add an utterance's loss, and its weight to the number that the total is divided by."""
        self.loss_total += loss
        self.loss_count += weight
        self.terms = _summed(self.terms, {name: [term, weight] for name, term in terms.items()})

    def __add__(self, other: "ErrorCounts") -> "ErrorCounts":
        sums = {
            key: value + vars(other)[key] for key, value in vars(self).items() if key != "terms"
        }
        return ErrorCounts(**sums, terms=_summed(self.terms, other.terms))

    def summary(self) -> dict[str, Any]:
        """Return the object that metrics.jsonl and summary.json hold. Rates are percentages."""
        counts = {key: value for key, value in vars(self).items() if type(value) is int}
        del counts["loss_count"], counts["undecoded"]
        cer = 100 * self.character_errors / max(self.characters, 1)
        return {
            "loss": self.loss_total / self.loss_count if self.loss_count else None,
            **{f"loss_{name}": total / count for name, (total, count) in self.terms.items()},
            "cer": None if self.undecoded else cer,
            "wer": None if self.undecoded else 100 * self.word_errors / max(self.words, 1),
            **counts,
        }


def _summed(first: _Terms, second: _Terms) -> _Terms:
    shared = {
        name: [a + b for a, b in zip(first[name], second[name])] for name in first if name in second
    }
    return first | second | shared
