"""Present results to the user: log lines, timing tables, transcripts, trackers and HTML pages."""

from pathlib import Path
from typing import Any

Record = dict[str, Any]  # One line of a run's metrics.


class EvaluationFolder:
    """The files that an evaluation writes, in its run or wherever `--output` says."""

    def __init__(self, path: Path) -> None:
        self.tuning, self.hypotheses = path / "tuning.json", path / "hypotheses.jsonl"
        self.reference_trn, self.hypothesis_trn = path / "reference.trn", path / "hypothesis.trn"
        self.analysis, self.summary = path / "analysis.json", path / "summary.json"

    def names(self) -> list[str]:
        """List the files in the order in which they are written, with the summary last."""
        return [path.name for path in vars(self).values()]
