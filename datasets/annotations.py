"""Long recordings, each with an ELAN, TextGrid, SRT or VTT file of its name beside it."""

from collections.abc import Iterator
from pathlib import Path

from asr.data import Audio, Source, Utterance, audio, protocol_classes
from asr.data.readers import annotations
from asr.data.readers.annotations.tier import Tier, choose_tiers
from asr.data.utterance import speaker_by_folder
from asr.support.errors import InputError, shortlist
from asr.support.imports import import_extra


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    import_extra("pympi", "annotations", f"Reading {source.root}")  # That is no file's fault.
    files, top = _files_of(source, name)
    recordings = [path for path in files if path.suffix.lower() in audio.SUFFIXES]
    annotated = annotations.by_recording(files, recordings)
    for path in annotated.get(None, ()):
        message = "it has no audio of its name beside it. Add or remove it."
        source.reject(str(path), message, "missing audio")
    stems = {path.with_suffix("") for path in annotated if path}
    read: dict[str, bool] = {}  # Each tier's name, and whether it was read.
    for recording in recordings:
        if recording in annotated:
            for tier in _chosen_tiers(source, recording, annotated[recording], read):
                yield from _utterances(source, recording, tier, recording.relative_to(top))
        elif recording.with_suffix("") not in stems:
            message = "it has no annotation file. Add one, or move it away and use asr.label."
            source.reject(str(recording), message, "missing text")
    if read:
        taken, left = ([repr(n) for n in read if read[n] is wanted] for wanted in (True, False))
        others = f", and not from {shortlist(left, 20)}. data.tiers chooses" if left else ""
        source.note(f"The texts of {name} are from the tiers {shortlist(taken, 20)}{others}.")


def _files_of(source: Source, name: str) -> tuple[list[Path], Path]:
    """A `data_path` that is one annotation file is the training set."""
    root = source.root
    if not root.is_file():
        return source.files_of(name), source.folder_of(name)
    source.named_for(name, [root])
    beside = [path for path in source.entries(root.parent) if path.suffix.lower() in audio.SUFFIXES]
    return [root, *filter(None, annotations.by_recording([root], beside))], root.parent


def _chosen_tiers(
    source: Source, recording: Path, paths: list[Path], read: dict[str, bool]
) -> list[Tier]:
    for path in paths:
        source.depends_on(path)
    try:
        tiers, unread = annotations.read_tiers(paths, recording)
        chosen = choose_tiers(tiers, source.config.tiers)
    except InputError as error:
        source.reject(str(recording), str(error))
        return []
    if unread:
        source.note(
            f"Beside {tiers[0].path.suffix if tiers else 'other'} files, "
            f"{unread[0].suffix} files of the same name are not read."
        )
    if not any(tier.annotations for tier in chosen):
        source.note(f"{paths[0]} has no annotation with a text, so it gives no utterance.")
    for tier in tiers:
        if tier.annotations:
            read[tier.name] = read.get(tier.name, False) or tier in chosen
    return chosen


def _utterances(source: Source, recording: Path, tier: Tier, inside: Path) -> Iterator[Utterance]:
    for note in tier.notes:
        source.note(note)
    folder = speaker_by_folder(inside)
    for start, end, text, speaker, origin in tier.annotations:
        if end <= start:
            source.reject(origin, "it ends before it starts, or as it does. Correct its times.")
            continue
        times = f"{round(start * 1000):08}-{round(end * 1000):08}"
        where = Audio(str(recording), start, round(end - start, 6))
        identifier = f"{inside.with_suffix('')}-{tier.name}-{times}"
        yield Utterance(identifier, where, text, speaker or folder, origin=origin)


Preprocessor, Dataset = protocol_classes(read_split)
