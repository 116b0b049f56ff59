"""Spell text with a published model's own word pieces, and with any letters that those lack."""

import collections
import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asr.config import DataConfig, TextConfig
from asr.support.errors import InputError
from asr.support.files import read_json
from asr.support.imports import import_extra
from asr.text.normalise import FIRST_BYTE, WORDSEP, as_words, lower, written_words
from asr.text.preprocessor import Preprocessor, Sampling
from asr.text.tokens import TokenTable

PIECES_FILE = "tokenizer.json"
_CONTROL, _BYTE = re.compile(r"<\|.*\|>"), re.compile(r"<0x([0-9A-F]{2})>")


class PublishedPieces:
    """The content of a `tokenizer.json`, numbered as our classes are: the blank comes last."""

    def __init__(self, content: dict[str, Any], names: list[str]) -> None:
        """`names` are those of all pieces in their new order, and then the blank's."""
        numbers = {name: number for number, name in enumerate(names)}
        # The library starts a new word after an added token, and in Parakeet each digit is one.
        added = [t for t in content["added_tokens"] if t["special"] or _is_control(t["content"])]
        added = [token | {"id": numbers[token["content"]], "special": True} for token in added]
        model = content["model"] | {"vocab": numbers}
        self.names = names
        self.content: dict[str, Any] = content | {"model": model, "added_tokens": added}
        self.content["post_processor"] = None  # It would add control tokens by their old numbers.
        silent = {token["content"] for token in added}
        self.tokens = ["" if name in silent else _written(name) for name in names[:-1]]

    @classmethod
    def read(cls, path: Path, num_classes: int, blank: int) -> "PublishedPieces":
        """Read the file of a model with this many classes, of which one is the blank."""
        with reading_pieces(path, f"the {num_classes:,} word pieces of its model") as content:
            numbers = numbers_in(content)
            names = sorted(numbers, key=numbers.__getitem__)
            is_whole = [numbers[name] for name in names] == list(range(num_classes))
            if not (is_whole and content["model"]["type"] == "BPE" and WORDSEP in names):
                raise ValueError
            names.append(names.pop(blank))
            pieces = cls(content, names)
            pieces.encoder()
            return pieces

    def with_letters(self, letters: Iterable[str]) -> "PublishedPieces":
        new = sorted(set(letters) - set(self.names))
        return PublishedPieces(self.content, [*self.names[:-1], *new, self.names[-1]])

    def tokenizer(self, rules: TextConfig, lower_case: bool) -> "PublishedTokenizer":
        return PublishedTokenizer(self, rules, lower_case)

    def encoder(self) -> Any:
        """Build a tokenizer in which no text is a control token."""
        return self.library_tokenizer(added_tokens=[], padding=None, truncation=None)

    def library_tokenizer(self, **changes: Any) -> Any:
        library = import_extra("tokenizers", "transformers", "A published model's word pieces")
        return library.Tokenizer.from_str(json.dumps(self.content | changes))


class PublishedTokenizer(Preprocessor):
    """With `lower_case`, capitals count as small letters, in targets and in references."""

    def __init__(self, source: PublishedPieces, rules: TextConfig, lower_case: bool) -> None:
        letters = [token for token in source.tokens if len(token) == 1 and token.islower()]
        aliases = {c.upper(): c for c in letters if lower_case and c.upper().lower() == c}
        super().__init__(TokenTable(source.tokens, aliases), [], text_config=rules)
        self.source, self.lower_case, self._encoder = source, lower_case, source.encoder()

    @staticmethod
    def for_text(
        source: PublishedPieces, config: DataConfig, characters: Mapping[str, int]
    ) -> "PublishedTokenizer":
        """Add a piece for each of the training text's characters that has none."""
        keys = "tokens", "num_pieces", "lexicon", "subword_sampling", "prepend_wordsep"
        if given := [key for key in (*keys, "append_wordsep") if getattr(config, key)]:
            raise InputError(
                f"A published head has its own word pieces. Remove data.{given[0]}, or train a new "
                "head."
            )
        # Text in capitals alone would be spelled letter by letter, and unteach the model its words.
        cases: collections.Counter[bool] = collections.Counter()
        for unit, count in characters.items():
            cases[unit.isupper()] += count * (unit.upper() != unit.lower() and len(unit) == 1)
        has_capitals = any(token != token.lower() for token in source.tokens if len(token) > 1)
        lower_case = not has_capitals or (cases[True] > 0 and not cases[False])
        written = map(source.tokenizer(config.text, lower_case).reference, characters)
        letters = {letter for text in written for letter in text} - {" "}
        return source.with_letters(letters).tokenizer(config.text, lower_case)

    @property
    def names(self) -> list[str]:
        return self.source.names[:-1]

    def spell(self, text: str, sampling: Sampling | None = None) -> list[str]:
        """A character without a piece stays in the result, unless bytes can spell it."""
        encoding = self._encoder.encode(text := self.reference(text))
        pieces = zip(encoding.ids, encoding.offsets)
        return [
            unit
            for number, (start, end) in pieces
            for unit in ([self.tokens[number]] if self._writes(number) else text[start:end].strip())
        ]

    def encode(self, text: str, sampling: Sampling | None = None) -> Tensor:
        numbers = self._encoder.encode(self.reference(text)).ids
        return torch.tensor(list(filter(self._writes, numbers)), dtype=torch.long)

    def reference(self, text: str) -> str:
        text = self.unify_apostrophes(lower(text, self.text_config) if self.lower_case else text)
        normaliser = self._encoder.normalizer
        return as_words(normaliser.normalize_str(text) if normaliser else text)

    def decode(self, indices: Iterable[int]) -> str:
        return written_words(self.tokens_to_text(indices))

    def files(self) -> dict[str, str | bytes]:
        return super().files() | {PIECES_FILE: json.dumps(self.source.content, ensure_ascii=False)}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"published": {"lower_case": self.lower_case}}

    def _writes(self, number: int) -> bool:
        return number < len(self.tokens) and bool(self.tokens[number])


@contextlib.contextmanager
def reading_pieces(path: Path, expected: str) -> Iterator[dict[str, Any]]:
    """Give the content of a `tokenizer.json`, and blame that file for a failure in the block."""
    content = read_json(path)
    try:
        yield content
    except InputError:
        raise
    except Exception:  # tokenizers raises no narrower kind.
        raise InputError(f"{path} does not have {expected}. Copy it again.") from None


def numbers_in(content: dict[str, Any]) -> dict[str, int]:
    added = {token["content"]: token["id"] for token in content["added_tokens"]}
    return content["model"]["vocab"] | added


def _is_control(name: str) -> bool:
    return bool(_CONTROL.fullmatch(name))


def _written(name: str) -> str:
    if not (match := _BYTE.fullmatch(name)):
        return name
    if (byte := int(match[1], 16)) >= 0x80:
        return chr(FIRST_BYTE + byte)
    return WORDSEP if chr(byte).isspace() else chr(byte) if chr(byte).isprintable() else ""
