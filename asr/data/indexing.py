"""Build the index of a subset from its dataset module, or reuse the one that is cached."""

import array
import collections
import hashlib
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray

from asr.config import CorpusConfig, TextConfig
from asr.data import audio
from asr.data.cache import cached, digest
from asr.data.index import VERSION, Index, Records, pack_record
from asr.data.parallel import parallel_map
from asr.data.source import Source, file_state
from asr.data.utterance import Audio, Utterance
from asr.text import normalise

Reader = Callable[[Source, str], Iterable[Utterance]]

# Up to this many utterances, every audio header is read and every audio file watched for changes.
# Beyond it, a sample decides whether the stated lengths can be trusted.
EXHAUSTIVE_LIMIT = 20_000
_SAMPLE = 1000
_TEXTS_AT_ONCE = 10_000


def open_index(
    reader: Reader,
    reader_key: str,
    corpus: CorpusConfig,
    subset: str,
    text: TextConfig,
    cache: Path,
    reuse: bool = True,
) -> Index:
    """`reader_key` must change whenever the reader would give other utterances."""
    settings = corpus.model_dump(include=set(CorpusConfig.model_fields) - {"splits", "weight"})
    name = digest(VERSION, reader_key, settings, subset, text.model_dump())

    def build(folder: Path) -> None:
        source = Source(corpus)
        _build(folder, reader(source, subset), source, subset, text)

    is_current = _is_current if reuse else lambda _: False
    return cached(cache / "index" / name, is_current, build, Index)


def _is_current(folder: Path) -> bool:
    index = Index(folder)
    unchanged = all(file_state(path) == state for path, state in index.meta["consulted"].items())
    return unchanged and index.meta["reusable"]


def _build(
    folder: Path, utterances: Iterable[Utterance], source: Source, subset: str, text: TextConfig
) -> None:
    columns = _write_records(folder, _named(utterances, text, source))
    rejected = len(source.findings)
    if not rejected and not columns.seconds:
        message = f"the subset {subset} has no utterances. Check its files, or data.splits."
        source.reject(str(source.root), message, "empty subset")
    if columns.empty_texts:
        source.note(f"{columns.empty_texts:,} texts of {subset} are empty, and so mean silence.")
    np.save(folder / "offsets.npy", columns.offsets)
    records = Records(folder)
    seconds = _measure(records, np.array(columns.seconds, np.float64), source)
    np.save(folder / "seconds.npy", seconds)
    np.save(folder / "flags.npy", _shared_ids(records, columns, source))
    np.save(folder / "keys.npy", columns.keys)
    np.save(folder / "speakers.npy", columns.speakers)
    np.save(folder / "shards.npy", columns.shards)
    meta = {
        "version": VERSION,
        "reusable": source.reusable,
        "consulted": source.consulted,
        "characters": columns.characters,
        "findings": source.findings,
        "rejected": rejected,
        "notes": source.notes,
        "fingerprint": digest(columns.content.hexdigest(), zlib.crc32(seconds.round(2).data)),
    }
    (folder / "index.json").write_text(json.dumps(meta))


def _named(
    utterances: Iterable[Utterance], config: TextConfig, source: Source
) -> Iterator[tuple[Utterance, bool]]:
    """Normalised utterances that all have an id, and whether that was made up."""
    for identifier, where, text, speaker, seconds, origin in utterances:
        if "\0" in f"{identifier}{where.source}{text}{speaker}":
            source.reject(origin, "it holds a NUL character. Remove that.")
            continue
        unnamed = not identifier
        if unnamed:
            identifier = os.path.splitext(where.source.rpartition("/")[2])[0]  # noqa: PTH122
            identifier += f"-{where.offset_seconds:.2f}" if where.offset_seconds else ""
        text = normalise(text, config)
        yield Utterance(identifier, where, text, speaker, seconds, origin or identifier), unnamed


class _Columns:
    def __init__(self) -> None:
        self.offsets = array.array("q", [0])
        self.seconds = array.array("d")
        self.ids = array.array("q")
        self.unnamed = array.array("b")
        self.keys = array.array("I")
        self.speakers = array.array("I")
        self.shards = array.array("I")
        self.characters: collections.Counter[str] = collections.Counter()
        self.content = hashlib.sha256()
        self.empty_texts = 0

    def count_characters(self, texts: list[str]) -> None:
        encoded = "".join(texts).encode("utf-32-le", "surrogatepass")
        counts = np.bincount(np.frombuffer(encoded, np.uint32))
        self.characters.update({chr(code): int(counts[code]) for code in counts.nonzero()[0]})
        self.content.update("\n".join(texts).encode(errors="surrogatepass"))
        self.empty_texts += texts.count("")
        texts.clear()


def _write_records(folder: Path, utterances: Iterable[tuple[Utterance, bool]]) -> _Columns:
    columns, end = _Columns(), 0
    texts: list[str] = []
    with (folder / "records.bin").open("wb") as file:
        for utterance, unnamed in utterances:
            where = utterance.audio
            end += file.write(pack_record(utterance))
            columns.offsets.append(end)
            columns.seconds.append(where.duration_seconds or utterance.seconds or math.nan)
            columns.ids.append(hash(utterance.id))
            columns.keys.append(zlib.crc32(utterance.id.encode(errors="replace")))
            columns.unnamed.append(unnamed)
            columns.speakers.append(zlib.crc32(utterance.speaker.encode(errors="replace")))
            columns.shards.append(_shard(where) if where.place else 0)
            texts.append(utterance.text)
            if len(texts) == _TEXTS_AT_ONCE:
                columns.count_characters(texts)
    columns.count_characters(texts)
    return columns


def _shard(where: Audio) -> int:
    """The unit that is best read in one go: a tar file, or a Parquet file's row group."""
    if where.kind == "command":
        return 0
    group = where.place.split(":")[0] if where.kind == "parquet" else ""
    return zlib.crc32(os.fsencode(where.source + group))


def _measure(records: Records, stated: ndarray, source: Source) -> ndarray:
    """Each utterance's length: from its audio's header wherever the stated one is in doubt."""
    seconds = stated.copy()
    done = np.zeros(len(records), bool)

    cut: list[int] = []

    def probe(position: int) -> float | audio.AudioError:
        where = records[position].audio
        try:
            extent = audio.probe(where)
        except audio.AudioError as error:
            return error
        if where.kind == "head" and not extent.is_whole:
            cut.append(position)
        return extent.seconds

    def probe_all(chosen: ndarray) -> int:
        positions = (chosen & ~done).nonzero()[0]
        results = parallel_map(probe, positions, len(positions), "Reading audio headers")
        for position, result in zip(positions, results):
            if isinstance(result, audio.AudioError):
                utterance = records[position]
                source.reject(utterance.origin, str(result), result.kind)
                source.watch_faulty(utterance.audio.source)
                source.reusable &= utterance.audio.kind != "command"  # It may work next time.
            seconds[position] = math.nan if isinstance(result, audio.AudioError) else result
        done[positions] = True
        return int((abs(seconds - stated) > audio.TOLERANCE_SECONDS + 0.01 * stated).sum())

    sample = np.zeros_like(done)
    sample[:: 1 if len(records) <= EXHAUSTIVE_LIMIT else len(records) // _SAMPLE] = True
    for position in sample.nonzero()[0].tolist():
        source.depends_on(Path(records[position].audio.source))
    if probe_all(sample):
        wrong = probe_all(~done)
        source.note(f"{wrong:,} stated durations differ from the audio's own, which are used.")
    plausible = (stated > 0) & (stated <= audio.MAX_UTTERANCE_SECONDS)
    probe_all(~plausible | _absent(records, ~done))
    if cut:
        source.note(
            f"{len(cut):,} of the {done.sum():,} files checked are longer than their duration, "
            f"such as that of {records[min(cut)].origin}, and are cut there as NeMo does. "
            "data.duration_cuts=false reads them whole."
        )
    return seconds


def _absent(records: Records, chosen: ndarray) -> ndarray:
    absent = np.zeros_like(chosen)
    for position, path in enumerate(records.files() if chosen.any() else ()):
        if path and not os.access(path, os.R_OK):
            absent[position] = True
    return absent & chosen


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
