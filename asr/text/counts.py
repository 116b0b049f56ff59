"""Error counts. They are whole numbers, so that sums over ranks and batches are exact."""

from dataclasses import asdict, astuple, dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein


@dataclass
class Counts:
    utterances: int = 0
    words: int = 0
    word_errors: int = 0
    characters: int = 0
    character_errors: int = 0
    loss_total: float = 0.0
    loss_count: int = 0
    too_long: int = 0  # Targets that do not fit their frames, and so have no loss.
    unreadable: int = 0

    def add_transcript(self, reference: str, hypothesis: str) -> None:
        """Both are words parted by single spaces."""
        words = reference.split()
        self.utterances += 1
        self.words += len(words)
        self.word_errors += Levenshtein.distance(words, hypothesis.split())
        self.characters += len(reference)
        self.character_errors += Levenshtein.distance(reference, hypothesis)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other))))

    def summary(self) -> dict[str, Any]:
        """The object that metrics.jsonl and summary.json hold. Rates are percentages."""
        counts = {key: value for key, value in asdict(self).items() if type(value) is int}
        del counts["loss_count"]
        return {
            "loss": self.loss_total / self.loss_count if self.loss_count else None,
            "cer": 100 * self.character_errors / max(self.characters, 1),
            "wer": 100 * self.word_errors / max(self.words, 1),
            **counts,
        }
