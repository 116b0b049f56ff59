"""Read Lhotse cuts, or recordings with supervisions. Each supervision is an utterance."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asr.data import Audio, Source, Utterance, protocol_classes
from asr.data.readers.columns import as_name
from asr.data.readers.commands import audio_from_command
from asr.data.readers.tables import json_rows
from asr.support.errors import InputError

Entry = dict[str, Any]


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    folder = source.root.parent if source.root.is_file() else source.root
    manifests = [path for path in source.entries(folder) if ".json" in path.name]
    candidates = [source.root] if source.root.is_file() else manifests
    supervisions = [path for path in candidates if "supervision" in path.name]
    cuts = [path for path in candidates if "cuts" in path.name]
    for path in source.named_for(name, cuts or supervisions or candidates):
        recordings: dict[str, Entry] | None = None
        for origin, entry in json_rows(source, path):
            if "recording_id" in entry and recordings is None:
                recordings = _read_recordings(source, path, manifests)
            try:
                if recordings is None:
                    yield from _from_cut(source, entry, path, origin)
                elif recording := recordings.get(entry["recording_id"]):
                    yield from _utterance(source, entry, recording, 0.0, path, origin)
                else:
                    source.reject(
                        origin, f"no recording has the id {entry['recording_id']}. Add it."
                    )
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                source.reject(origin, f"not a whole Lhotse entry ({error!r}). Write it again.")


def _read_recordings(source: Source, supervisions: Path, manifests: list[Path]) -> dict[str, Entry]:
    paths = [path for path in manifests if "recording" in path.name or "audio" in path.name]
    twin = supervisions.name.replace("supervision", "recording")
    paths = [path for path in paths if path.name == twin] or paths
    if not paths:
        raise InputError(f"{supervisions} needs its recordings beside it, in {twin}.")
    return {entry.get("id", ""): entry for path in paths for _, entry in json_rows(source, path)}


def _from_cut(source: Source, cut: Entry, path: Path, origin: str) -> Iterator[Utterance]:
    if "recording" not in cut:
        kind = cut.get("type", "cut")
        source.reject(origin, f"this {kind} has no recording. Store it with CutSet.save_audios.")
    elif not cut.get("supervisions"):
        source.reject(origin, "this cut has no supervision. Remove it.", "missing text")
    else:
        for entry in cut["supervisions"]:
            entry = {"channel": cut.get("channel", 0), **entry}
            yield from _utterance(
                source, entry, cut["recording"], float(cut["start"]), path, origin
            )


def _utterance(
    source: Source, entry: Entry, recording: Entry, cut_start: float, path: Path, origin: str
) -> Iterator[Utterance]:
    """Yield the supervision's utterance, or report why it has none."""
    start, duration = cut_start + float(entry["start"]), float(entry["duration"])
    channel = entry.get("channel", 0)
    channels = channel if isinstance(channel, list) else [channel]
    part = next((file for file in recording["sources"] if channels[0] in file["channels"]), None)
    if start >= float(recording["duration"]):
        message = f"{entry['id']} starts at {start:g} s, where its recording is over. Correct it."
        source.reject(origin, message, "bad segment")
    if not isinstance(entry.get("text"), str):
        source.reject(origin, f"{entry['id']} has no text. Add one.", "missing text")
    elif start >= float(recording["duration"]):
        return
    elif (
        part is None
        or part["type"] not in ("file", "command")
        or recording.get("transforms")
        or (len(channels) > 1 and sorted(channels) != sorted(part["channels"]))
    ):
        message = "its audio is not one stored file or channel. Store it with CutSet.save_audios."
        source.reject(origin, message)
    elif audio := (
        Audio(source.locate(part["source"], path))
        if part["type"] == "file"
        else audio_from_command(part["source"], source, path, origin)
    ):
        if len(channels) == 1 and len(part["channels"]) > 1:
            audio = audio._replace(channel=part["channels"].index(channels[0]))
        audio = audio._replace(
            offset_seconds=audio.offset_seconds + start, duration_seconds=duration
        )
        name, speaker = as_name(entry["id"]), as_name(entry.get("speaker"))
        language = as_name(entry.get("language"))
        custom = entry["custom"] if isinstance(entry.get("custom"), dict) else {}
        text, columns = entry["text"], custom | entry
        yield Utterance(name, audio, text, speaker, None, origin, "", "", language, columns)


Preprocessor, Dataset = protocol_classes(read_split)
