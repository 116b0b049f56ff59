"""Write an evaluation's results, with each utterance's speaker, length and audio."""

import contextlib
import itertools
import re
from pathlib import Path
from typing import Any

from asr.data.batching.examples import CorpusExamples
from asr.data.corpus import identity
from asr.data.corpus.splits import EVERYTHING
from asr.data.dataset import Data
from asr.data.hashing import digest
from asr.evaluation.meters import ScoredUtterance, Tally
from asr.reporting import EvaluationFolder
from asr.runs.folder import RunFolder
from asr.runs.outputs import ResultFiles
from asr.support.errors import InputError
from asr.support.files import as_json, read_json, write_atomically, writing
from asr.text import mistakes
from asr.text.normalised import KEY, normaliser_for

FORMAT_VERSION = 1

_WORST = 20


def result_files(folder: Path) -> ResultFiles:
    files, predates_ledger = EvaluationFolder(folder), False
    with contextlib.suppress(InputError, TypeError):
        analysis = read_json(files.analysis)
        predates_ledger = "confusions" in analysis and "weights" not in analysis
    return ResultFiles(folder, files.names(), predates_ledger)


def unedited_folder(usual: Path) -> Path:
    """Return `usual`, or if its results were edited, the next numbered folder without edits."""
    others = (usual.with_name(f"{usual.name}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([usual], others)
    return next(path for path in candidates if not result_files(path).edited())


def content_hash(data: Data, split: str, tally: Tally) -> str:
    """Hash the audio and the references that were scored, whatever their order and names."""
    identities, rows = data.identities(split), tally.transcripts
    scored = identities[[row.position for row in rows]] if len(identities) else identities
    return digest(identity.fingerprint(scored), sorted(row.reference for row in rows))


def describe_data(data: Data, split: str) -> dict[str, Any]:
    config = data.config
    return {
        "path": config.data_path,
        "dataset": config.dataset,
        "split": "all" if split == EVERYTHING else split,
        "fingerprint": data.examples(split).fingerprint,
    }


def write_results(
    folder: Path,
    data: Data,
    split: str,
    tally: Tally,
    scores: dict[str, Any],
    tuning: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Fill the folder, and return the error analysis.

    `scores` must name their `weights`, and say whether they are `tuned_on_this_data`.
    """
    transcripts, scored = _with_distinct_ids(tally.transcripts), describe_data(data, split)
    rows = [_describe(data, split, transcript) for transcript in transcripts]
    num_trained = int(identity.share_audio(data.identities(split), data.history.trained).sum())
    basis = {key: scores[key] for key in ("weights", "tuned_on_this_data")}
    scored["content"] = content_hash(data, split, tally)
    basis |= {"trained_on": num_trained, "data": scored}
    analysis = {"version": FORMAT_VERSION, "split": scored["split"], "beam": "decode" in scores}
    apply, part = normaliser_for(scores[KEY]["language"]).apply, scores[KEY]
    plain = [row | {key: apply(row[key]) for key in ("reference", "hypothesis")} for row in rows]
    analysis |= basis | mistakes.analyse(plain if part["is_headline"] else rows, _WORST)
    analysis["is_normalised"] = part["is_headline"]
    scores = scores | {KEY: part | mistakes.intervals(plain)}
    summary = scores | {"skipped_entries": data.rejected(split)} | basis
    hypotheses: list[dict[str, Any]] = [transcript.as_row() for transcript in transcripts]
    if scores.get("decode", {}).get("nbest", 1) > 1:
        for row, transcript in zip(hypotheses, transcripts):
            row["nbest"] = [{"text": text, "score": score} for text, score in transcript.nbest]
    names = EvaluationFolder(folder)
    files = {
        names.hypotheses: "".join(map(as_json, hypotheses)),
        names.reference_trn: "".join(_trn(row, "reference") for row in rows),
        names.hypothesis_trn: "".join(_trn(row, "hypothesis") for row in rows),
        names.analysis: as_json(analysis, indent=1),
        names.summary: as_json(summary, indent=2),
    }
    if tuning:
        files[names.tuning] = as_json(tuning, indent=1)
    result_files(folder).write({path.name: content for path, content in files.items()})
    return analysis


def write_worst(folder: RunFolder, data: Data, split: str, tally: Tally) -> None:
    """Write the last validation's worst utterances, so that a running job has some to report."""
    counted, shown = mistakes.choose_splitters(row.reference for row in tally.transcripts)
    rows = [transcript.as_row() | {"transcript": transcript} for transcript in tally.transcripts]
    worst = mistakes.worst(rows, _WORST, counted, shown)
    worst = [_describe(data, split, row.pop("transcript")) | row for row in worst]
    with writing(folder.path):
        content = as_json({"version": FORMAT_VERSION, "split": split, "worst": worst})
        write_atomically(folder.worst, content)


def _with_distinct_ids(transcripts: list[ScoredUtterance]) -> list[ScoredUtterance]:
    """Number the ids that repeat, also once sclite's forbidden spaces and brackets are gone."""
    taken: set[str] = set()
    last_number: dict[str, int] = {}  # Or many rows with one id would each count from 1.
    distinct = []
    for transcript in transcripts:
        name, number = transcript.id, last_number.get(transcript.id, 1)
        while _trn_name(name) in taken:
            number += 1
            name = f"{transcript.id}#{number}"
        last_number[transcript.id] = number
        taken.add(_trn_name(name))
        distinct.append(transcript._replace(id=name))
    return distinct


def _trn_name(identifier: str) -> str:
    return re.sub(r"[\s()]", "_", identifier)


def _describe(data: Data, split: str, transcript: ScoredUtterance) -> dict[str, Any]:
    row: dict[str, Any] = {**transcript.as_row(), "speaker": "", "seconds": None, "audio": None}
    if isinstance(examples := data.examples(split), CorpusExamples):
        utterance = examples.corpus[transcript.position]
        row |= {"speaker": utterance.speaker, "seconds": utterance.seconds}
        row["audio"] = utterance.audio._asdict()
        row |= {"columns": utterance.columns} if utterance.columns else {}
    return row


def _trn(row: dict[str, Any], key: str) -> str:
    """Format a line for sclite, which takes the id up to a hyphen or underscore as the speaker."""
    speaker = re.sub(r"[\s()_-]", ".", row["speaker"]) or "all"
    return f"{row[key]} ({speaker}-{_trn_name(row['id'])})\n".lstrip()
