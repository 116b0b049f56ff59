"""Gather what a report shows of each run. Nothing that a run's config names is imported or run."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from asr.config import Config
from asr.criteria.registry import criterion_entry
from asr.data.audio.clips import encode_clip
from asr.data.utterance import Audio
from asr.reporting import EvaluationFolder
from asr.reporting.page import RunReport, SplitErrors, Transitions
from asr.runs import adapted
from asr.runs.folder import RunFolder
from asr.runs.run import Run, load_config
from asr.runs.scores import RunScores
from asr.runs.weights import load_safely
from asr.support.errors import InputError
from asr.support.files import read_json, read_lines
from asr.text import mistakes

_WORST = 8


def summarise_runs(paths: Sequence[Path], with_audio: bool) -> list[RunReport]:
    folders = list({run.resolve(): run for path in paths for run in _runs_in(path)})
    shared = Path(os.path.commonpath([run.parent for run in folders]))
    return [_summarise(RunFolder(run), str(run.relative_to(shared)), with_audio) for run in folders]


def _runs_in(path: Path) -> list[Path]:
    candidates = [path] if RunFolder(path).config.is_file() else sorted(path.glob("*/"))
    if not (runs := [run for run in candidates if RunFolder(run).config.is_file()]):
        raise InputError(f"{path} is no run folder: it has no config.json. Check the path.")
    return runs


def _summarise(folder: RunFolder, name: str, with_audio: bool) -> RunReport:
    config = load_config(folder.config)
    scores = RunScores(folder)
    run = RunReport(name, config.model_dump(), scores.records, scores.validation())
    run.verdict = _verdict(folder, config, scores)
    run.transitions = _transitions(folder, config)
    try:
        run.splits = _splits(folder, config, scores)
        for row in (row for split in run.splits for row in split.worst):
            row["characters"] = mistakes.align_within_words(row["reference"], row["hypothesis"])
            has_clip = with_audio and row["audio"]
            row["clip"] = encode_clip(Audio(**row["audio"])) if has_clip else None
        if folder.provenance.exists():
            run.start = read_json(folder.provenance)["starts"][-1]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{folder} has a damaged JSON file ({error!r}). Copy it again.") from None
    return run


def _verdict(folder: RunFolder, config: Config, scores: RunScores) -> list[str]:
    """Take the verdict of `asr.adapt`, unless training has gone on since."""
    if folder.adaptation.exists():
        stored = adapted.read(folder)
        if scores.classify_weights(stored["result"].get("weights")) == "best":
            return stored["verdict"]
    return list(filter(None, [scores.gain(config)]))


def _splits(folder: RunFolder, config: Config, scores: RunScores) -> list[SplitErrors]:
    validated = [folder.evaluation(name).name for name in config.evaluation.validation_sets]
    splits = {}
    for path in sorted(folder.evaluations.glob("*/")):
        if not (files := EvaluationFolder(path)).analysis.exists():
            continue
        name, analysis = path.name, read_json(files.analysis)
        is_validation = name in validated or bool(analysis.get("tuned_on_this_data"))
        if (weights := scores.classify_weights(analysis.get("weights"))) == "other":
            splits[name] = SplitErrors(name, is_validation, [], weights=weights)
            continue
        lines = read_lines(files.hypotheses) if files.hypotheses.exists() else ()
        rows = [json.loads(line) for _, line in lines]
        worst, confusions = analysis["worst"][:_WORST], mistakes.confusions(rows, list)
        splits[name] = SplitErrors(name, is_validation, worst, analysis, confusions, path, weights)
    if (latest := folder.worst).exists():
        stored = read_json(latest)
        name = folder.evaluation(stored["split"]).name
        split = splits.setdefault(name, SplitErrors(name, True, []))
        evaluated = EvaluationFolder(folder.evaluation(name)).analysis
        if not split.analysis or latest.stat().st_mtime > evaluated.stat().st_mtime:
            split.worst, split.is_from_training = stored["worst"][:_WORST], True
    return sorted(splits.values(), key=lambda split: not split.is_validation)


def _transitions(folder: RunFolder, config: Config) -> Transitions | None:
    paths = [folder.weights("criterion", best) for best in (True, False)]
    entry, path = criterion_entry(config), next(filter(Path.exists, paths), None)
    tokenizer = entry.has_transitions and path and Run(folder.path, config).stored_tokenizer
    if not (path and tokenizer):
        return None
    names = entry.transition_names(tokenizer.tokens)
    return Transitions(names, load_safely(path)["transitions"][1:].float().numpy())
