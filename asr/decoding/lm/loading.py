"""Open a language model's file. A large one becomes arrays in the cache, which processes share."""

import json
from pathlib import Path

import numpy as np

from asr.data.cache import cache_root, cached
from asr.data.hashing import digest
from asr.decoding.lm import kenlm
from asr.decoding.lm.arpa import read_arpa
from asr.decoding.lm.ngrams import NgramModel
from asr.support.errors import InputError
from asr.support.files import file_state

FORMAT_VERSION = 1

_CACHED_BYTES = 2**20


def open_lm(path: Path, is_temporary: bool = False) -> NgramModel:
    if not path.is_file():
        raise InputError(f"The language model {path} does not exist. Correct --lm or decode.lm.")
    if is_temporary or path.stat().st_size < _CACHED_BYTES:
        return _read(path)
    origin = {"version": FORMAT_VERSION, "file": file_state(str(path))}

    def is_current(folder: Path) -> bool:
        stored = json.loads((folder / "model.json").read_bytes())
        return origin.items() <= stored.items() and bool(_arrays(folder))

    def build(folder: Path) -> None:
        model = _read(path)
        np.save(folder / "unigrams.npy", model.arrays.unigrams)
        np.save(folder / "longer.npy", model.arrays.longer)
        description = origin | {"order": model.order, "names": model.names}
        (folder / "model.json").write_text(json.dumps(description), encoding="utf-8")

    def load(folder: Path) -> NgramModel:
        stored = json.loads((folder / "model.json").read_bytes())
        return NgramModel(stored["names"], stored["order"], *_arrays(folder))

    # Not under data.cache_dir, which a moved run's config may name on another machine.
    folder = cache_root(None) / "lm" / digest(str(path.resolve()))
    return cached(folder, is_current, build, load, setting="XDG_CACHE_HOME")


def _read(path: Path) -> NgramModel:
    with path.open("rb") as file:
        is_binary = file.read(len(kenlm.MAGIC)) == kenlm.MAGIC
    return kenlm.read_binary(path) if is_binary else read_arpa(path)


def _arrays(folder: Path) -> list[np.ndarray]:
    # Nothing writes to them. But read-only arrays would have the kernels compiled a second time.
    paths = folder / "unigrams.npy", folder / "longer.npy"
    return [np.asarray(np.load(path, mmap_mode="c")) for path in paths]
