"""Build the index of a subset from its dataset module, or reuse the one that is cached."""

import array
import collections
import functools
import hashlib
import json
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy import ndarray

from asr.config import CorpusConfig, TextConfig
from asr.data import audio
from asr.data.audio import RETRY_SECONDS, TOLERANCE_SECONDS, AudioError, try_probe
from asr.data.audio.marks import mark_of_name, recording_mark, samples_mark
from asr.data.cache import cached
from asr.data.corpus import identity
from asr.data.corpus.index import VERSION, Index, Records, key_of, pack_record
from asr.data.hashing import digest
from asr.data.readers.columns import as_name, find_column
from asr.data.readers.modules import is_bundled
from asr.data.readers.source import Source
from asr.data.utterance import Audio, ModelLabelled, Utterance
from asr.support.files import file_state
from asr.support.parallel import parallel_map
from asr.text import normalise
from asr.text.normalise import without_invisible
from asr.text.scripts import TAG

Reader = Callable[[Source, str], Iterable[Utterance]]

_TEXTS_AT_ONCE = 10_000
_MOST_CHANNELS = 9999
_SURROGATE = re.compile("[\ud800-\udfff]")
_CHUNK = 64  # A thread marks this many utterances at once.
_QUICK_SECONDS = 1e-4  # Storage that takes longer than this per utterance is read on all cores.
_RECENT_MARKS = 2**14  # This many recordings' marks are cached for their other segments.
# Up to this many utterances, every audio header is read and every audio file watched for changes.
# Beyond it, a sample decides whether the stated lengths can be trusted.
EXHAUSTIVE_LIMIT = 20_000
_SAMPLE = 1000
_FAULTY_SHARE = 0.002
_LONGEST_BELIEVED_SECONDS = 4 * 3600  # A longer stated length is checked against its audio.


def open_index(
    module: ModuleType, corpus: CorpusConfig, subset: str, text: TextConfig, cache: Path
) -> Index:
    settings = corpus.model_dump(include=set(CorpusConfig.model_fields) - {"weight"})
    name = digest(VERSION, _reader_key(module), settings, subset, text.stored())

    def build(folder: Path) -> None:
        source = Source(corpus, text)
        columns = _write_records(folder, module.read_split(source, subset), source)
        if source.must_read_again:
            source = Source(corpus, text, source.base_indices)
            columns = _write_records(folder, module.read_split(source, subset), source)
        _finish(folder, columns, source, subset)

    # A user's reader may open files behind the Source's back, so it runs at each start.
    is_current = _is_current if is_bundled(module) else lambda _: False
    return cached(cache / "index" / name, is_current, build, Index)


def _is_current(folder: Path) -> bool:
    index = Index(folder)
    unchanged = all(file_state(path) == state for path, state in index.meta["consulted"].items())
    unchanged &= all(os.environ.get(key) == value for key, value in index.meta["variables"].items())
    if not (unchanged and index.meta["reusable"]):
        return False
    # A read may have failed for a reason that left no mark on the file.
    failed = np.isnan(index.seconds).nonzero()[0].tolist() if index.findings else []
    return all(audio.why_absent(index[position].audio) for position in failed)


def _finish(folder: Path, columns: "_Columns", source: Source, subset: str) -> None:
    source.note_audio_folders()
    rejected = len(source.findings)
    if not rejected and not columns.seconds:
        message = f"the subset {subset} has no utterances. Check its files, or data.splits."
        source.reject(str(source.root), message, "empty subset")
    if columns.empty_texts:
        source.note(f"{columns.empty_texts:,} texts of {subset} are empty, and so mean silence.")
    np.save(folder / "offsets.npy", columns.offsets)
    records = Records(folder)
    identities = columns.identities()
    is_unreadable = _mark_recordings(records, identities)
    seconds = measure(records, np.array(columns.seconds, np.float64), is_unreadable, source)
    _mark_spans(records, identities, seconds)
    np.save(folder / "identities.npy", identities)
    np.save(folder / "seconds.npy", seconds)
    np.save(folder / "flags.npy", _shared_ids(records, columns, source))
    np.save(folder / "keys.npy", columns.keys)
    np.save(folder / "names.npy", np.frombuffer(columns.names, "<u8"))
    np.save(folder / "speakers.npy", columns.speakers)
    np.save(folder / "shards.npy", columns.shards)
    np.save(folder / "labelled.npy", np.array(columns.model_labelled, bool))
    np.save(folder / "marked.npy", columns.marked)
    np.save(folder / "languages.npy", columns.spoken)
    np.save(folder / "cells.npy", columns.cell_numbers)
    (folder / "tags.json").write_text(json.dumps(columns.tags), encoding="ascii")
    meta = {
        "version": VERSION,
        "reusable": source.reusable,
        "consulted": source.consulted,
        "variables": source.variables,
        "splits": list(columns.splits),
        "languages": list(columns.languages),
        "cells": list(columns.cells),
        "columns": list(columns.column_names),
        "characters": columns.characters,
        "findings": source.findings,
        "rejected": rejected,
        "notes": source.notes,
        "fingerprint": digest(columns.content.hexdigest(), zlib.crc32(seconds.round(2).data)),
    }
    (folder / "index.json").write_text(json.dumps(meta), encoding="ascii")


def _normalise_all(
    utterances: Iterable[Utterance], source: Source
) -> Iterator[tuple[Utterance, bool, list[str]]]:
    """Yield each normalised utterance with an id, whether the id is made up, and its raw tags."""
    config, with_invisible = source.text, []
    for utterance in utterances:
        identifier, where, text, speaker, seconds, origin, *more = utterance
        if "\0" in f"{identifier}{where.source}{text}{speaker}":
            source.reject(origin, "it holds a NUL character. Remove that.")
            continue
        if not text.isascii() and (half := _SURROGATE.search(text)):
            message = f"its text has U+{ord(half[0]):04X}, half of a character. Remove that."
            source.reject(origin, message)
            continue
        if config.version > 1 and without_invisible(text) != text:
            with_invisible.append(origin or identifier)
        unnamed, tags = not identifier, TAG.findall(text)
        if unnamed:
            identifier = os.path.splitext(where.source.rpartition("/")[2])[0]  # noqa: PTH122
            identifier += f"-{where.offset_seconds:.2f}" if where.offset_seconds else ""
        text = normalise(text, config)
        kind = ModelLabelled if isinstance(utterance, ModelLabelled) else Utterance
        origin = origin or identifier
        fields = identifier, where, text, speaker, seconds, origin, *more
        yield kind._make(fields), unnamed, tags
    if with_invisible:
        source.note(
            f"Invisible marks, such as zero-width spaces, are dropped from {len(with_invisible):,} "
            f"texts, such as that of {with_invisible[0]}."
        )


def _name_hash(utterance: Utterance, unnamed: bool, root: str) -> bytes:
    """Hash the id. For a made-up id, hash what sets the utterance apart wherever the corpus is."""
    name, where = utterance.id, utterance.audio
    if unnamed and where.place:
        name = utterance.text
    elif unnamed:
        inside = where.source.removeprefix(root)
        folder = inside.split("/")[-2:-1] if inside == where.source else inside.split("/")[:-1]
        name = "/".join([*folder, name])
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()


class _Columns:
    def __init__(self, tags_are_units: bool) -> None:
        self.tags_are_units = tags_are_units
        self.tags: list[tuple[int, list[str]]] = []  # Each entry is a text's position and its tags.
        self.names = bytearray()
        self.splits: dict[str, int] = {}  # Numbers the distinct values of the split column.
        self.marked = array.array("I")
        self.languages: dict[str, int] = {}  # Numbers the distinct languages.
        self.spoken = array.array("I")
        self.cells: dict[tuple[tuple[str, str], ...], int] = {}  # Numbers the distinct rows' cells.
        self.cell_numbers = array.array("I")
        self.column_names: dict[str, None] = {}
        self.starts = array.array("d")
        self.channels = array.array("q")
        self.stated_identities: dict[int, str] = {}  # The keys are positions.
        self.offsets = array.array("q", [0])
        self.seconds = array.array("d")
        self.ids = array.array("q")
        self.unnamed = array.array("b")
        self.model_labelled = array.array("b")
        self.keys = array.array("I")
        self.speakers = array.array("I")
        self.shards = array.array("I")
        self.characters: collections.Counter[str] = collections.Counter()
        self.content = hashlib.sha256()
        self.empty_texts = 0

    def identities(self) -> ndarray:
        """Return the identities as the reader knew them. An unknown recording or end is 0."""
        rows = np.zeros(len(self.starts), identity.DTYPE)
        starts = np.nan_to_num(1000 * np.array(self.starts))
        rows["start_ms"] = starts.round().clip(0, identity.LATEST_MS)
        rows["channel"] = np.maximum(self.channels, identity.ALL_CHANNELS)
        rows[list(self.stated_identities)] = identity.from_texts(self.stated_identities.values())
        return rows

    def add_cells(self, utterance: Utterance, wanted: list[str]) -> None:
        """Note an utterance's value in each of the `wanted` columns."""
        cells: tuple[tuple[str, str], ...] = ()
        if wanted:
            roles = {"speaker": utterance.speaker, "language": utterance.language}
            row = {name: value for name, value in roles.items() if value}
            row |= utterance.columns or {}
            self.column_names |= dict.fromkeys(filter(None, row))
            found = ((name, find_column(name, row)) for name in wanted)
            cells = tuple((name, as_name(column and row[column])) for name, column in found)
        self.cell_numbers.append(self.cells.setdefault(cells, len(self.cells)))

    def add_texts(self, texts: list[str]) -> None:
        self.characters.update(count_characters(texts, self.tags_are_units))
        self.content.update("\n".join(texts).encode(errors="surrogatepass"))
        self.empty_texts += texts.count("")
        texts.clear()


def count_characters(texts: list[str], tags_are_units: bool) -> collections.Counter[str]:
    letters, characters = "\n".join(texts), collections.Counter[str]()
    if tags_are_units:
        characters.update(TAG.findall(letters))
        letters = TAG.sub("", letters)
    encoded = letters.replace("\n", "").encode("utf-32-le", "surrogatepass")
    counts = np.bincount(np.frombuffer(encoded, np.uint32))
    characters.update({chr(code): int(counts[code]) for code in counts.nonzero()[0]})
    return characters


def _write_records(folder: Path, utterances: Iterable[Utterance], source: Source) -> _Columns:
    columns, end = _Columns(source.text.tags == "token"), 0
    root = f"{source.root.parent if source.root.is_file() else source.root}/"
    texts: list[str] = []
    with (folder / "records.bin").open("wb") as file:
        for position, (utterance, unnamed, tags) in enumerate(_normalise_all(utterances, source)):
            where = utterance.audio
            if tags:
                columns.tags.append((position, tags))
            if utterance.identity and identity.is_identity(utterance.identity):
                columns.stated_identities[position] = utterance.identity
            columns.marked.append(columns.splits.setdefault(utterance.split, len(columns.splits)))
            languages = columns.languages
            columns.spoken.append(languages.setdefault(utterance.language, len(languages)))
            columns.add_cells(utterance, source.config.score_by)
            columns.starts.append(where.offset_seconds)
            channel = identity.ALL_CHANNELS if where.channel is None else where.channel
            columns.channels.append(min(channel, _MOST_CHANNELS))
            end += file.write(pack_record(utterance))
            columns.offsets.append(end)
            columns.seconds.append(where.duration_seconds or utterance.seconds or math.nan)
            columns.ids.append(hash(utterance.id))
            columns.keys.append(key_of(utterance.id))
            columns.unnamed.append(unnamed)
            columns.model_labelled.append(isinstance(utterance, ModelLabelled))
            columns.names += _name_hash(utterance, unnamed, root)
            columns.speakers.append(zlib.crc32(utterance.speaker.encode(errors="replace")))
            columns.shards.append(_shard(where) if where.place else 0)
            texts.append(utterance.text)
            if len(texts) == _TEXTS_AT_ONCE:
                columns.add_texts(texts)
    columns.add_texts(texts)
    return columns


def _shard(where: Audio) -> int:
    """Hash the unit that is best read in one go: a tar file, or a Parquet file's row group."""
    if where.kind == "command":
        return 0
    group = where.place.split(":")[0] if where.kind == "parquet" else ""
    return zlib.crc32(os.fsencode(where.source + group))


def _shared_ids(records: Records, columns: _Columns, source: Source) -> ndarray:
    """Report the ids that the corpus repeats, and flag the made-up ones that need a suffix."""
    _, group, sizes = np.unique(columns.ids, return_inverse=True, return_counts=True)
    shared, unnamed = sizes[group] > 1, np.array(columns.unnamed, bool)
    first: dict[str, str] = {}
    for position in (shared & ~unnamed).nonzero()[0]:
        utterance = records[position]
        if utterance.id in first:
            message = f"the id {utterance.id} is also at {first[utterance.id]}. Rename one."
            source.reject(utterance.origin, message, "duplicate id")
        first.setdefault(utterance.id, utterance.origin)
    return shared & unnamed


def _reader_key(module: ModuleType) -> str:
    path = Path(module.__file__ or "")
    return _hash_of_reading_code(path) if is_bundled(module) else str(path)


@functools.cache
def _hash_of_reading_code(path: Path) -> str:
    """Hash the code that reads a corpus, so that an upgrade never reuses a stale index."""
    package = Path(__file__).parents[2]
    folders = [path.parent, package / "data", package / "text", package / "support"]
    sources = [source for folder in folders for source in sorted(folder.rglob("*.py"))]
    return digest(path.name, [source.read_text(encoding="utf-8") for source in sources])


def _mark_recordings(records: Records, identities: ndarray) -> ndarray:
    """Fill in each `recording` that the corpus did not state. Return a mask of unreadable rows."""
    recent_mark = functools.lru_cache(_RECENT_MARKS)(recording_mark)
    marks, is_unreadable = identities["recording"], np.zeros(len(records), bool)

    def mark_chunk(first: int) -> None:
        chunk = marks[first : first + _CHUNK].tolist()
        for number, recording in enumerate(records.recordings(first, first + _CHUNK)):
            if not (mark := chunk[number] or recent_mark(*recording)):
                is_unreadable[first + number] = True
            chunk[number] = mark or mark_of_name(" ".join(recording))
        marks[first : first + _CHUNK] = np.array(chunk, np.uint64)

    # While reads come from memory, threads would only queue for the interpreter's lock.
    firsts, started, done = range(0, len(records), _CHUNK), time.monotonic(), 0
    while done < len(firsts) and time.monotonic() - started < 0.1 + done * _CHUNK * _QUICK_SECONDS:
        mark_chunk(firsts[done])
        done += 1
    for _ in parallel_map(mark_chunk, firsts[done:], len(firsts) - done, "Identifying recordings"):
        pass
    return is_unreadable


def _mark_spans(records: Records, identities: ndarray, seconds: ndarray) -> None:
    """Fill in each end that the corpus did not state, and in a small index each `samples`."""
    ends = identities["start_ms"] + np.nan_to_num(np.ceil(1000 * seconds), nan=math.inf)
    is_open = identities["end_ms"] == 0
    identities["end_ms"][is_open] = ends[is_open].clip(max=identity.LATEST_MS)
    if len(records) <= EXHAUSTIVE_LIMIT:
        readable = (~np.isnan(seconds)).nonzero()[0]
        spans = (records[position].audio for position in readable)
        marks = parallel_map(samples_mark, spans, len(readable), "Identifying utterances")
        identities["samples"][readable] = np.array(list(marks), np.uint64)


def measure(records: Records, stated: ndarray, is_unreadable: ndarray, source: Source) -> ndarray:
    """Return each utterance's seconds, from the audio header if the stated length is in doubt."""
    seconds = stated.copy()
    done = np.zeros(len(records), bool)
    cut: list[int] = []

    def probe(position: int) -> float | AudioError:
        where = records[position].audio
        if isinstance(extent := try_probe(where), AudioError):
            return extent
        if where.kind == "head" and not extent.is_whole:
            cut.append(position)
        return extent.seconds

    def probe_all(chosen: ndarray) -> int:
        positions = (chosen & ~done).nonzero()[0]
        results = list(parallel_map(probe, positions, len(positions), "Reading audio headers"))
        for pause in RETRY_SECONDS:
            if retried := [index for index, result in enumerate(results) if _is_transient(result)]:
                time.sleep(pause)
            for index in retried:
                results[index] = probe(positions[index])
        for position, result in zip(positions, results):
            if isinstance(result, AudioError):
                utterance = records[position]
                source.reject(utterance.origin, str(result), result.kind)
                source.watch_faulty(utterance.audio.source)
                source.reusable &= utterance.audio.kind != "command"  # It may work next time.
            seconds[position] = math.nan if isinstance(result, AudioError) else result
        done[positions] = True
        return int((abs(seconds - stated) > TOLERANCE_SECONDS + 0.01 * stated).sum())

    sample = np.zeros_like(done)
    sample[:: 1 if len(records) <= EXHAUSTIVE_LIMIT else len(records) // _SAMPLE] = True
    for position in sample.nonzero()[0].tolist():
        source.depends_on(Path(records[position].audio.source))
    if probe_all(sample):
        wrong = probe_all(~done)
        source.note(f"{wrong:,} stated durations differ from the audio's own, which are used.")
    elif np.isnan(seconds[sample]).sum() > _FAULTY_SHARE * sample.sum():
        probe_all(~done)  # Otherwise training would take so many failures for an outage.
    plausible = (stated > 0) & (stated <= _LONGEST_BELIEVED_SECONDS)
    probe_all(~plausible | is_unreadable)
    if cut:
        source.note(
            f"{len(cut):,} of the {done.sum():,} files checked are longer than their duration, "
            f"such as that of {records[min(cut)].origin}, and are cut there as NeMo does. "
            "data.duration_cuts=false reads them whole, or in a list with offsets, "
            'data.columns.offset="".'
        )
    return seconds


def _is_transient(result: float | AudioError) -> bool:
    return isinstance(result, AudioError) and result.is_absent and result.kind != "missing audio"
