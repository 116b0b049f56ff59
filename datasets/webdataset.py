"""Read WebDataset tar shards, as `asr.pack` writes: `KEY.flac` with `KEY.txt` or `KEY.json`."""

import itertools
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

from asr.data import Audio, Source, Utterance, protocol_classes
from asr.data.audio import SUFFIXES
from asr.data.corpus.shards import listed_shards
from asr.data.readers.columns import as_name, as_seconds, utterance_class
from asr.support.errors import InputError


def read_split(source: Source, name: str) -> Iterator[Utterance]:
    shards = listed_shards(source, name)
    if shards is None:
        files = [path for path in source.walk(source.root) if path.suffix == ".tar"]
        shards = source.named_for(name, [source.root] if source.root.is_file() else files)
    for path in shards:
        source.depends_on(path)
        try:
            with tarfile.open(path, "r:") as archive:
                yield from _read_shard(source, path, archive)
        except (tarfile.TarError, OSError) as error:
            raise InputError(
                f"{path} is no whole, uncompressed tar file ({error}). Copy it again."
            ) from None


def _read_shard(source: Source, path: Path, archive: tarfile.TarFile) -> Iterator[Utterance]:
    def key_of(member: tarfile.TarInfo) -> str:
        folder, slash, file = member.name.rpartition("/")
        return folder + slash + file.partition(".")[0]

    def text_of(member: tarfile.TarInfo | None) -> str | None:
        file = member and archive.extractfile(member)
        return file.read().decode("utf-8-sig") if file else None

    for key, members in itertools.groupby(filter(tarfile.TarInfo.isfile, archive), key_of):
        parts = {Path(member.name).suffix.lower(): member for member in members}
        origin = f"{path}, {key}"
        audio = next((member for suffix, member in parts.items() if suffix in SUFFIXES), None)
        try:
            details = dict(json.loads(text_of(parts.get(".json")) or "{}"))
            text = text_of(parts[".txt"]) if ".txt" in parts else details.get("text")
        except (ValueError, TypeError, RecursionError) as error:
            source.reject(origin, f"its text or JSON cannot be read ({error}). Pack it again.")
            continue
        if not audio or not isinstance(text, str):
            source.reject(origin, "it lacks its audio or its text. Pack it again.")
            continue
        where = Audio(str(path), kind="member", place=f"{audio.offset_data}:{audio.size}")
        speaker, seconds = as_name(details.get("speaker")), as_seconds(details.get("duration"))
        kind = utterance_class(details.get("labelled_by"))
        name, identity = as_name(details.get("id", key)), as_name(details.get("identity"))
        language = as_name(details.get("language"))
        yield kind(name, where, text, speaker, seconds, origin, identity, "", language, details)


Preprocessor, Dataset = protocol_classes(read_split)
