"""Gather what a report shows of each run. Nothing that a run's config names is imported or run."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import soundfile

from asr.config import Config
from asr.criteria.registry import criterion_entry
from asr.data import audio
from asr.data.utterance import Audio
from asr.reporting.page.model import Run, Transitions
from asr.reporting.records import read_records
from asr.runs.weights import load_safely, weights_path
from asr.support.errors import InputError
from asr.support.files import read_json
from asr.system.config import load_config
from asr.text import Preprocessor

_WORST = 8
_CLIP_RATE, _CLIP_SECONDS = 16_000, 30


def summarise_runs(paths: Sequence[Path], with_audio: bool) -> list[Run]:
    folders = list({run.resolve(): run for path in paths for run in _runs_in(path)})
    shared = Path(os.path.commonpath([run.parent for run in folders]))
    return [_summarise(run, str(run.relative_to(shared)), with_audio) for run in folders]


def _runs_in(path: Path) -> list[Path]:
    if (path / "config.json").is_file():
        return [path]
    if not (found := [config.parent for config in sorted(path.glob("*/config.json"))]):
        raise InputError(f"{path} is no run folder: it has no config.json. Check the path.")
    return found


def _summarise(folder: Path, name: str, with_audio: bool) -> Run:
    config = load_config(folder / "config.json")
    run = Run(name, config.model_dump(), read_records(folder))
    run.transitions = _transitions(folder, config)
    analyses = sorted(folder.glob("eval/*/analysis.json"), key=lambda path: path.stat().st_mtime)
    sources = [*folder.glob("worst.json"), *analyses]
    try:
        run.evaluations = [read_json(path) | {"split": path.parent.name} for path in analyses]
        if sources:
            newest = read_json(max(sources, key=lambda path: path.stat().st_mtime))
            run.worst_split, run.worst = newest["split"], newest["worst"][:_WORST]
        for row in run.worst:
            row["clip"] = _clip(row["audio"]) if with_audio else None
        if (folder / "provenance.json").exists():
            run.start = read_json(folder / "provenance.json")["starts"][-1]
    except (LookupError, TypeError) as error:
        raise InputError(f"{folder} has a damaged JSON file ({error!r}). Copy it again.") from None
    return run


def _clip(place: dict[str, Any] | None) -> bytes | None:
    """The start of an utterance as FLAC, if its audio is a file that is still there."""
    if not place or place["kind"] == "command" or not Path(place["source"]).is_file():
        return None
    try:
        whole = Audio(**place)
        excerpt = whole._replace(duration_seconds=min(audio.probe(whole).seconds, _CLIP_SECONDS))
        samples = audio.load(excerpt, _CLIP_RATE)
    except InputError:
        return None
    clip = io.BytesIO()
    soundfile.write(clip, samples.clip(-1, 1), _CLIP_RATE, format="FLAC")
    return clip.getvalue()


def _transitions(folder: Path, config: Config) -> Transitions | None:
    paths = [weights_path(folder, "criterion", best) for best in (True, False)]
    entry, found = criterion_entry(config), [path for path in paths if path.exists()]
    if not (entry.has_transitions and found and (folder / "text.json").exists()):
        return None
    names = entry.transition_names(Preprocessor.load(folder).tokens)
    return Transitions(names, load_safely(found[0])["transitions"][1:].float().numpy())
