"""Spell text with Whisper's pieces of bytes, which its control and timestamp tokens follow."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr.config import TextConfig
from asr.text.normalise import FIRST_BYTE, WORDSEP
from asr.text.preprocessor import Sampling
from asr.text.published import PublishedPieces, PublishedTokenizer, numbers_in, reading_pieces
from asr.text.scripts import is_spaceless

TIMESTAMP_SECONDS = 0.02
# A piece's name has one visible character for each byte. The others are numbered on from 256.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(0x100) if byte not in _VISIBLE]
_AS_BYTES = {0x100 + number: byte for number, byte in enumerate(_INVISIBLE)}
_AS_TOKEN = {code: WORDSEP * chr(code).isspace() for code in [*range(0x21), 0x7F]}
_AS_TOKEN |= {0xDC00 + byte: chr(FIRST_BYTE + byte) for byte in range(0x80, 0x100)}


class BytePieces(PublishedPieces):
    """The content of Whisper's `tokenizer.json`, in its own order. There is no blank.

    `letters` are those of the texts that the model has been fine-tuned on.
    """

    def __init__(self, content: dict[str, Any], letters: Iterable[str] = ()) -> None:
        self.content, self.letters = content, "".join(sorted(set(letters)))
        numbers = numbers_in(content)
        self.names = sorted(numbers, key=numbers.__getitem__)
        self.end, self.start = numbers["<|endoftext|>"], numbers["<|startoftranscript|>"]
        self.translate, self.transcribe = numbers["<|translate|>"], numbers["<|transcribe|>"]
        self.previous, self.untimed = numbers["<|startofprev|>"], numbers["<|notimestamps|>"]
        self.no_speech = self.untimed - 1  # Its name differs between versions.
        self.languages = {self.names[n][2:-2]: n for n in range(self.start + 1, self.translate)}
        self.tokens = [_written(name) if n < self.end else "" for n, name in enumerate(self.names)]

    @classmethod
    def read_stored(cls, path: Path, letters: str) -> "BytePieces":
        with reading_pieces(path, "Whisper's tokens") as content:
            pieces = cls(content, letters)
            pieces.encoder()
            return pieces

    def with_letters(self, letters: Iterable[str]) -> "BytePieces":
        return BytePieces(self.content, [*self.letters, *letters])

    def tokenizer(self, rules: TextConfig, lower_case: bool) -> "ByteTokenizer":
        return ByteTokenizer(self, rules, lower_case)

    def timestamp(self, seconds: float) -> int:
        return self.untimed + 1 + round(seconds / TIMESTAMP_SECONDS)

    def still_suppressed(self, published: Iterable[int]) -> list[int]:
        """Of the symbols that Whisper must never write, leave out those that it was trained on."""
        known = {*self.letters, WORDSEP}
        return [n for n in published if n >= self.end or not known.issuperset(self.tokens[n])]


class ByteTokenizer(PublishedTokenizer):
    source: BytePieces
    spells_anything = True

    @property
    def names(self) -> list[str]:
        return self.source.names

    def spell(self, text: str, sampling: Sampling | None = None) -> list[str]:
        return [self.tokens[number] for number in self.encode(text).tolist()]

    def encode(self, text: str, sampling: Sampling | None = None) -> Tensor:
        text = self.reference(text)
        spaced = f" {text}" if text and not is_spaceless(text[0]) else text
        numbers = self._encoder.encode(spaced, add_special_tokens=False).ids
        return torch.tensor(numbers, dtype=torch.long)

    def unknown(self, text: str) -> list[str]:
        return []

    def unify_apostrophes(self, text: str) -> str:
        return text

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        return settings | {"published": settings["published"] | {"letters": self.source.letters}}


def _written(name: str) -> str:
    """Return what a piece writes. A part of a character stays as the code points of its bytes."""
    content = name.translate(_AS_BYTES).encode("latin-1")
    return content.decode(errors="surrogateescape").translate(_AS_TOKEN)
