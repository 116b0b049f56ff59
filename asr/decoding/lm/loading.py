"""Word-level language models. Scores are natural logarithms."""

import importlib.util
import itertools
import math
import mmap
import tempfile
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, Protocol

from asr.decoding.lm.arpa import NgramEntry, read_entries
from asr.decoding.lm.estimate import END, START, UNKNOWN
from asr.support.errors import InputError
from asr.support.files import read_lines, writing
from asr.support.imports import import_extra

_LN_10 = math.log(10)
_MARKERS = (START, END, UNKNOWN)
_KENLM_MAGIC = b"mmap lm http://kheafield.com/code"
# In Python, an n-gram takes about 250 bytes.
_LARGE_BYTES = 20 * 2**20


class LanguageModel(Protocol):
    words: list[str]  # Without the markers.

    def start(self, at_sentence_start: bool = True) -> Hashable: ...

    def score(self, state: Any, word: str) -> tuple[Hashable, float]:
        """The next state, and the word's score. `word` is one of `words`, END or UNKNOWN."""


def open_lm(path: Path) -> LanguageModel:
    """KenLM reads binaries, and large ARPA files if it is installed."""
    if not path.is_file():
        raise InputError(f"The language model {path} does not exist. Correct --lm or decode.lm.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(_KENLM_MAGIC):
        return KenLM(path, _binary_words(path))
    if not importlib.util.find_spec("flashlight") or not _is_large_arpa(path):
        return NgramModel(read_entries(path))
    unigrams = itertools.takewhile(lambda entry: len(entry[0]) == 1, read_entries(path))
    words = [word for (word,), _, _ in unigrams]
    if start.lstrip().startswith(b"\\data\\"):
        return KenLM(path, words)
    # KenLM, as flashlight builds it, reads only plain UTF-8.
    with writing(Path(tempfile.gettempdir())), tempfile.NamedTemporaryFile() as plain:
        plain.writelines(f"{line}\n".encode() for _, line in read_lines(path, keep_blank=True))
        plain.flush()
        return KenLM(path, words, unpacked=Path(plain.name))


def _is_large_arpa(path: Path) -> bool:
    """Whether its text is long, and starts with the header, as KenLM demands."""
    _, first = next(read_lines(path), (0, ""))
    sizes = itertools.accumulate(len(line) + 1 for _, line in read_lines(path, keep_blank=True))
    return first.lstrip().startswith("\\data\\") and any(size > _LARGE_BYTES for size in sizes)


class NgramModel:
    def __init__(self, entries: Iterable[NgramEntry]) -> None:
        self._table = {
            tuple(map(_marker_or_word, words)): (probability * _LN_10, backoff * _LN_10)
            for words, probability, backoff in entries
        }
        unigrams = {words[0]: scores[0] for words, scores in self._table.items() if len(words) == 1}
        self.words = [word for word in unigrams if word not in _MARKERS]
        self._context = max(map(len, self._table), default=1) - 1
        # A closed vocabulary has no score for other words, and some toolkits write -99.
        if unigrams.get(UNKNOWN, -math.inf) <= -99 * _LN_10:
            self._table[UNKNOWN,] = min((unigrams[word] for word in self.words), default=0.0), 0.0
        self._table.setdefault((END,), (0.0, 0.0))

    def start(self, at_sentence_start: bool = True) -> Hashable:
        return (START,) if at_sentence_start and self._context else ()

    def score(self, state: tuple[str, ...], word: str) -> tuple[Hashable, float]:
        ngram, penalty = (*state, word), 0.0
        following = ngram[max(len(ngram) - self._context, 0) :]
        while ngram not in self._table:
            penalty += self._table.get(ngram[:-1], (0.0, 0.0))[1]
            ngram = ngram[1:]
        return following, penalty + self._table[ngram][0]


class KenLM:
    def __init__(self, path: Path, words: list[str], unpacked: Path | None = None) -> None:
        purpose = f"The KenLM model {path}"
        dictionary = import_extra("flashlight.lib.text.dictionary", "lm", purpose).Dictionary
        kenlm = import_extra("flashlight.lib.text.decoder.kenlm", "lm", purpose)
        self.words = [word for word in words if _marker_or_word(word) not in _MARKERS]
        self._index = {word: index for index, word in enumerate([*self.words, *_MARKERS])}
        try:
            self._model = kenlm.KenLM(str(unpacked or path), dictionary(list(self._index)))
        except (RuntimeError, ValueError) as error:
            reason = str(error).strip().splitlines()[-1]
            raise InputError(f"KenLM cannot read {path}: {reason} Build it again.") from None

    def start(self, at_sentence_start: bool = True) -> Hashable:
        return self._model.start(not at_sentence_start)

    def score(self, state: Any, word: str) -> tuple[Hashable, float]:
        following, score = self._model.score(state, self._index[word])
        return following, score * _LN_10


def _marker_or_word(word: str) -> str:
    return word.lower() if word[:1] == "<" and word.lower() in _MARKERS else word


def _binary_words(path: Path) -> list[str]:
    """A KenLM binary ends with its words, each followed by a zero byte."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if (first := content.rfind(b"<unk>\0")) < 0:
            raise InputError(
                f"{path} is cut short, or was built without its words. Build it again."
            )
        return content[first:].decode(errors="replace").rstrip("\0").split("\0")
