"""The report of `asr.check`."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from asr.support.errors import Finding

_BAR_WIDTH = 40


@dataclass
class SplitSurvey:
    name: str
    utterances: int = 0
    seconds: list[float] = field(default_factory=list)  # One for each readable utterance.
    speakers: set[str] = field(default_factory=set)
    rates: collections.Counter[int] = field(default_factory=collections.Counter)
    characters: collections.Counter[str] = field(default_factory=collections.Counter)
    first_seen: dict[str, str] = field(default_factory=dict)  # Each character's first origin.
    notes: list[str] = field(default_factory=list)


def describe_split(split: SplitSurvey) -> str:
    total = sum(split.seconds)
    speakers = f", {len(split.speakers):,} speakers" if split.speakers else ""
    lines = [
        f"{split.name}: {split.utterances:,} utterances, {total / 3600:,.2f} hours "
        f"({total:,.1f} s){speakers}",
        "  rates: " + ", ".join(f"{rate} Hz ({n:,})" for rate, n in split.rates.most_common()),
        f"  alphabet ({len(split.characters)}): {''.join(sorted(split.characters))!r}",
    ]
    limit = max(split.characters.total() / 100_000, 3)
    for character, count in sorted(split.characters.items(), key=lambda item: item[1]):
        if count < limit and split.name == "train":
            name = f"{character!r} (U+{ord(character):04X})"
            lines.append(f"  rare: {name} x{count}, first at {split.first_seen[character]}")
    lines += [f"  {note}" for note in split.notes]
    if split.seconds:
        counts, edges = np.histogram(split.seconds, min(len(split.seconds), 10))
        lines.append("  durations:")
        for count, low, high in zip(counts, edges, edges[1:]):
            bar = "#" * -(-_BAR_WIDTH * count // counts.max())
            lines.append(f"  {low:8.2f} -{high:8.2f} s {count:9,} {bar}")
    return "\n".join(lines) + "\n"


def describe_findings(findings: Sequence[Finding]) -> str:
    if not findings:
        return "No problems found."
    kinds = collections.Counter(finding.kind for finding in findings)
    summary = ", ".join(f"{kind} ({count:,})" for kind, count in kinds.most_common())
    listed = "".join(f"{finding.kind}: {finding}\n" for finding in findings)
    return f"{listed}\nProblems found: {summary}."
