"""Write what an evaluation found, with what the corpus knows of each utterance."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asr.data.dataset import Data
from asr.data.examples import CorpusExamples
from asr.engine.meters import Tally, Transcript
from asr.files import as_json, write_atomically, writing
from asr.text import mistakes
from asr.text.counts import Counts

FORMAT_VERSION = 1

_WORST = 20


def results_folder(run: Path, split: str) -> Path:
    # A split may be named by a file's path, which must not lead out of the run folder.
    return run / "eval" / (Path(split).name.strip(".") or "split")


def write_results(
    run: Path,
    data: Data,
    split: str,
    tally: Tally,
    scores: dict[str, Any],
    nbest: Mapping[int, Any] | None = None,
) -> dict[str, Any]:
    """Fill `eval/SPLIT`, and return the error analysis. `nbest` goes by position."""
    rows = [_describe(data, split, each) for each in tally.transcripts]
    analysis = {"version": FORMAT_VERSION, "split": split, "beam": "decode" in scores}
    analysis |= mistakes.analyse(rows, _WORST)
    hypotheses = [
        each.as_row() | ({"nbest": nbest.get(each.position, [])} if nbest else {})
        for each in tally.transcripts
    ]
    files = {
        "hypotheses.jsonl": "".join(map(as_json, hypotheses)),
        "reference.trn": "".join(_trn(row, "reference") for row in rows),
        "hypothesis.trn": "".join(_trn(row, "hypothesis") for row in rows),
        "analysis.json": as_json(analysis, indent=1),
        "summary.json": as_json(scores | {"skipped_entries": data.rejected(split)}, indent=2),
    }
    folder = results_folder(run, split)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            write_atomically(folder / name, content)
    return analysis


def write_worst(run: Path, data: Data, split: str, tally: Tally) -> None:
    """The worst utterances of the last validation, so that a running job has some to report."""

    def errors(each: Transcript) -> int:
        counts = Counts()
        counts.add_transcript(each.reference, each.hypothesis)
        return counts.word_errors

    chosen = sorted(tally.transcripts, key=errors, reverse=True)[:_WORST]
    worst = mistakes.worst([_describe(data, split, each) for each in chosen], _WORST)
    with writing(run):
        content = as_json({"version": FORMAT_VERSION, "split": split, "worst": worst})
        write_atomically(run / "worst.json", content)


def _describe(data: Data, split: str, transcript: Transcript) -> dict[str, Any]:
    row: dict[str, Any] = {**transcript.as_row(), "speaker": "", "seconds": None, "audio": None}
    if isinstance(examples := data.examples(split), CorpusExamples):
        utterance = examples.corpus[transcript.position]
        row |= {"speaker": utterance.speaker, "seconds": utterance.seconds}
        row["audio"] = utterance.audio._asdict()
    return row


def _trn(row: dict[str, Any], key: str) -> str:
    """sclite reads the speaker from the id, up to its first hyphen or underscore."""
    speaker = re.sub(r"[\s()_-]", ".", row["speaker"]) or "all"
    name = re.sub(r"[\s()]", "_", row["id"])
    return f"{row[key]} ({speaker}-{name})\n".lstrip()
