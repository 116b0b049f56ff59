"""Gather what a report shows of each run. Nothing that a run's config names is imported or run."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asr.config import Config
from asr.criteria.registry import criterion_entry
from asr.data.audio.clips import clip_of
from asr.data.utterance import Audio
from asr.reporting.page.model import Run, SplitErrors, Transitions
from asr.runs.layout import config_path
from asr.runs.results.scores import RunScores
from asr.runs.run_folder import results_name
from asr.runs.weights import load_safely, weights_path
from asr.support.errors import InputError
from asr.support.files import read_json, read_lines
from asr.system.config import load_config
from asr.text import Preprocessor, mistakes

_WORST = 8


def summarise_runs(paths: Sequence[Path], with_audio: bool) -> list[Run]:
    folders = list({run.resolve(): run for path in paths for run in _runs_in(path)})
    shared = Path(os.path.commonpath([run.parent for run in folders]))
    return [_summarise(run, str(run.relative_to(shared)), with_audio) for run in folders]


def _runs_in(path: Path) -> list[Path]:
    if config_path(path).is_file():
        return [path]
    if not (found := [config.parent for config in sorted(path.glob("*/config.json"))]):
        raise InputError(f"{path} is no run folder: it has no config.json. Check the path.")
    return found


def _summarise(folder: Path, name: str, with_audio: bool) -> Run:
    config = load_config(config_path(folder))
    scores = RunScores(folder)
    run = Run(name, config.model_dump(), scores.records, scores.validation())
    run.transitions = _transitions(folder, config)
    try:
        run.splits = _splits(folder, config, scores)
        for row in (row for split in run.splits for row in split.worst):
            row["characters"] = mistakes.align_within_words(row["reference"], row["hypothesis"])
            row["clip"] = clip_of(Audio(**row["audio"])) if with_audio and row["audio"] else None
        if (folder / "provenance.json").exists():
            run.start = read_json(folder / "provenance.json")["starts"][-1]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{folder} has a damaged JSON file ({error!r}). Copy it again.") from None
    return run


def _splits(folder: Path, config: Config, scores: RunScores) -> list[SplitErrors]:
    validated = [results_name(name) for name in config.evaluation.validation_sets]
    splits = {}
    for path in sorted(folder.glob("eval/*/analysis.json")):
        name, analysis = path.parent.name, read_json(path)
        is_validation = name in validated or bool(analysis.get("tuned_on_this_data"))
        if (whose := scores.whose(analysis.get("weights"))) == "other":
            splits[name] = SplitErrors(name, is_validation, [], weights=whose)
            continue
        rows = [row for listed in path.parent.glob("hypotheses.jsonl") for row in _rows(listed)]
        worst, confusions = analysis["worst"][:_WORST], mistakes.confusions(rows, list)
        splits[name] = SplitErrors(
            name, is_validation, worst, analysis, confusions, path.parent, whose
        )
    if (latest := folder / "worst.json").exists():
        found = read_json(latest)
        name = results_name(found["split"])
        split = splits.setdefault(name, SplitErrors(name, True, []))
        evaluated = folder / "eval" / name / "analysis.json"
        if not split.analysis or latest.stat().st_mtime > evaluated.stat().st_mtime:
            split.worst, split.is_from_training = found["worst"][:_WORST], True
    return sorted(splits.values(), key=lambda split: not split.is_validation)


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for _, line in read_lines(path)]


def _transitions(folder: Path, config: Config) -> Transitions | None:
    paths = [weights_path(folder, "criterion", best) for best in (True, False)]
    entry, found = criterion_entry(config), [path for path in paths if path.exists()]
    if not (entry.has_transitions and found and (folder / "text.json").exists()):
        return None
    names = entry.transition_names(Preprocessor.load(folder).tokens)
    return Transitions(names, load_safely(found[0])["transitions"][1:].float().numpy())
