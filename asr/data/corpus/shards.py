"""Write WebDataset tar shards, and read the list of them. docs/data.md gives the format."""

import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile

from asr.data import audio
from asr.data.corpus import identity
from asr.data.corpus.corpus import Corpus
from asr.data.readers.source import MissingSplit, Source
from asr.data.utterance import Audio, ModelLabelled, Utterance
from asr.support.errors import InputError
from asr.support.files import stored_json, write_atomically
from asr.support.log import log
from asr.support.parallel import parallel_map

FORMAT_VERSION = 1
_LISTING = "shards.json"


def write_split(
    corpus: Corpus,
    folder: Path,
    name: str,
    per_shard: int,
    skip: bool,
    utterance_at: Callable[[int], Utterance] | None = None,
) -> list[Path]:
    """Write a split's shards. Each shard is a random draw of utterances, sorted longest first.

    A batch of similar lengths is then one stretch of one shard, and costs one seek. `utterance_at`
    gives a position's utterance, if its text is to be another than the corpus has.
    """

    def encode(position: int) -> dict[str, bytes] | str:
        utterance = utterance_at(position) if utterance_at else corpus[position]
        return _encode(utterance, corpus.identity_of(position))

    seconds = np.nan_to_num(corpus.seconds)
    shuffled = np.random.RandomState(0).permutation(len(corpus))
    paths = []
    for number, members in enumerate(np.array_split(shuffled, -(-len(corpus) // per_shard))):
        members = members[(-seconds[members]).argsort(kind="stable")]
        paths.append(folder / f"{name}-{number:06}.tar")
        samples = parallel_map(encode, members, len(members), paths[-1].name)
        with tarfile.open(paths[-1], "w", format=tarfile.USTAR_FORMAT) as archive:
            for position, sample in zip(members, samples):
                if isinstance(sample, str):
                    if not skip:
                        raise InputError(f"{sample}\ndata.on_error=skip packs the rest.")
                    log.warning(f"Not packed: {sample}")
                    continue
                for suffix, content in sample.items():
                    # An id may hold dots and slashes, which WebDataset gives a meaning.
                    member = tarfile.TarInfo(f"{name.replace('.', '_')}-{position:09}{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return paths


def write_listing(folder: Path, splits: dict[str, list[Path]]) -> None:
    sizes = {name: {p.name: p.stat().st_size for p in paths} for name, paths in splits.items()}
    listing = {"version": FORMAT_VERSION, "splits": sizes}
    write_atomically(folder / _LISTING, json.dumps(listing, indent=1))


def listed_shards(source: Source, name: str) -> list[Path] | None:
    """Return a split's shards after checking their sizes, or None if `asr.pack` wrote none here."""
    path = source.root / _LISTING
    source.depends_on(path)
    if not path.exists():
        return None
    with stored_json(path, FORMAT_VERSION) as listing:
        splits = dict(listing["splits"])
    if name not in splits:
        raise MissingSplit(f"{path} has no split {name}, only {', '.join(splits)}.")
    shards = {source.root / file: size for file, size in splits[name].items()}
    for shard, size in shards.items():
        # A tar file that is cut between two members looks whole.
        if not shard.is_file() or shard.stat().st_size != size:
            raise InputError(f"{shard} is missing or lacks its {size:,} bytes. Copy it again.")
    return list(shards)


def _encode(utterance: Utterance, identified: np.void) -> dict[str, bytes] | str:
    """Return one utterance's tar members by suffix, or the reason that it cannot be read."""
    where = utterance.audio
    try:
        samples, rate = audio.decode(where)
    except audio.AudioError as error:
        return f"{utterance.origin}: {error}"
    suffix = Path(where.source).suffix.lower()
    is_whole = audio.probe(where).is_whole if where.kind == "head" else where == Audio(where.source)
    if is_whole and suffix in (".flac", ".mp3", ".ogg", ".opus"):
        content = Path(where.source).read_bytes()
    else:
        suffix, content = _encode_losslessly(samples, rate)
    details = {"id": utterance.id, "speaker": utterance.speaker, "duration": len(samples) / rate}
    details = {**(utterance.columns or {})} | details
    details["identity"] = identity.as_text(identified)
    if utterance.language:
        details["language"] = utterance.language
    if isinstance(utterance, ModelLabelled):
        details["labelled_by"] = "model"
    return {suffix: content, ".txt": utterance.text.encode(), ".json": json.dumps(details).encode()}


def _encode_losslessly(samples: np.ndarray, rate: int) -> tuple[str, bytes]:
    buffer = io.BytesIO()
    for bits in (16, 24):
        levels = samples.astype(np.float64) * 2 ** (bits - 1)
        if (levels == levels.round()).all() and samples.min() >= -1 and samples.max() < 1:
            integers = levels.astype(np.int32) << (32 - bits)
            soundfile.write(buffer, integers, rate, f"PCM_{bits}", format="FLAC")
            return ".flac", buffer.getvalue()
    soundfile.write(buffer, samples, rate, "FLOAT", format="WAV")
    return ".wav", buffer.getvalue()
