"""Plant faults in a manifest's transcripts, and count how many of them `asr.audit` ranks first.

python tools/bench_audit.py plant corpus/validation.json planted/validation.json
python -m asr.audit --checkpoint_path RUN --data planted/validation.json --output audit.jsonl
python tools/bench_audit.py count planted/validation.json audit.jsonl
"""

import argparse
import collections
import json
import random
from pathlib import Path

from benchmarking import Row, read_rows

FAULTS = ("swapped", "cut", "added")


def with_fault(fault: str, text: str, other: str, rng: random.Random) -> str:
    """`other` is another utterance's text. A third of the words are cut, or as many are added."""
    words, others = text.split(), other.split()
    count = max(round(len(words) / 3), 1)
    if fault == "cut":
        first = rng.randrange(len(words) - count + 1)
        return " ".join(words[:first] + words[first + count :])
    if fault == "added":
        place = rng.randrange(len(words) + 1)
        return " ".join(words[:place] + others[:count] + words[place:])
    return other


def plant(rows: list[Row], share: float, seed: int) -> list[Row]:
    rng, planted = random.Random(seed), [dict(row) for row in rows]
    for number, place in enumerate(rng.sample(range(len(rows)), round(share * len(rows)))):
        fault, text = FAULTS[number % len(FAULTS)], rows[place]["text"]
        other = rng.choice([row["text"] for row in rows if row["text"] != text])
        planted[place] |= {"text": with_fault(fault, text, other, rng), "fault": fault}
    return planted


def count(planted: list[Row], ranked: list[Row]) -> None:
    faults = {row["id"]: row["fault"] for row in planted if "fault" in row}
    totals = collections.Counter(faults.values())
    for share in (0.05, 0.07, 0.1):
        top = ranked[: round(share * len(ranked))]
        found = collections.Counter(faults[row["id"]] for row in top if row["id"] in faults)
        kinds = ", ".join(f"{found[fault]} of {totals[fault]} {fault}" for fault in FAULTS)
        print(f"top {share:.0%}: {found.total() / len(faults):.1%} of the faults ({kinds})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["plant", "count"])
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("--share", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.step == "count":
        count(read_rows(args.first), read_rows(args.second))
        return
    rows = plant(read_rows(args.first), args.share, args.seed)
    for row in rows:
        row["audio"] = str((args.first.parent / row["audio"]).resolve())
    args.second.parent.mkdir(parents=True, exist_ok=True)
    args.second.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()
