"""Show a run's test transcripts, their error rates, and where its last epoch's time went."""

import json
import sys
from pathlib import Path

from asr.reporting import timing
from asr.runs.folder import RunFolder
from asr.runs.scores import read_records


def main(run: Path) -> None:
    rows = [
        json.loads(line) for line in (run / "eval/test/hypotheses.jsonl").open(encoding="utf-8")
    ]
    print("\nHeld-out speakers:")
    for row in rows[:: max(len(rows) // 6, 1)]:
        print(f"  {row['id']}\n    said:  {row['reference']}\n    heard: {row['hypothesis']}")
    scores = json.loads((run / "eval/test/summary.json").read_text(encoding="utf-8"))
    print(f"\nWER {scores['wer']:.2f}%, CER {scores['cer']:.2f}% on {scores['words']} words.\n")
    ranks = [
        record["ranks"] for record in read_records(RunFolder(run)) if record["event"] == "epoch"
    ][-1]
    print(f"The last epoch:\n{timing.table(ranks)}\n{timing.bottleneck(ranks)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
