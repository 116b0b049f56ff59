"""Turn transcripts into targets, and predictions into text."""

import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from asr.config import DataConfig, TextConfig
from asr.support.errors import InputError
from asr.support.files import read_lines, stored_json, write_atomically
from asr.text.normalise import WORDSEP, as_words, normalise, unicode_form
from asr.text.pieces import PieceModel
from asr.text.scripts import TAG, letters_and_tags
from asr.text.tokens import TokenTable, extend_tokens, read_lexicon, read_tokens

FORMAT_VERSION = 3
SETTINGS_FILE = "text.json"

APOSTROPHES = "'’ʼ‘"
Sampling = tuple[float, random.Random]  # The exponent and generator of subword sampling.


class Tokenizer(Protocol):
    """The interface that training and decoding need of a tokeniser. Texts come normalised."""

    tokens: list[str]  # What each token writes, with the word separator for a space.

    def encode(self, text: str, sampling: Sampling | None = None) -> Tensor:
        """Return the target for a transcript."""

    def decode(self, indices: Iterable[int]) -> str:
        """Return predicted tokens as words separated by single spaces."""

    def reference(self, text: str) -> str:
        """Return what a faultless model would write for a transcript."""

    def files(self) -> dict[str, str | bytes]:
        """Return the files that a run keeps of this tokeniser, by name."""


class Preprocessor:
    """Our tokeniser, which spells words by a sentencepiece model, a lexicon, or in letters.

    Targets index the tokens, or with `grapheme_targets` the graphemes, as gtn_applications'
    protocol has it when there is no lexicon.
    """

    wordsep = WORDSEP
    spells_anything = False  # If True, it has a token for each byte.

    def __init__(
        self,
        table: TokenTable,
        graphemes: Sequence[str],
        lexicon: dict[str, list[str]] | None = None,
        pieces: PieceModel | None = None,
        prepend_wordsep: bool = False,
        grapheme_targets: bool = False,
        text_config: TextConfig | None = None,
        append_wordsep: bool = False,
    ) -> None:
        self.tokens, self.aliases = table.tokens, table.aliases
        self.graphemes = list(graphemes)
        self.lexicon, self.pieces = lexicon, pieces
        self.prepend_wordsep, self.append_wordsep = prepend_wordsep, append_wordsep
        self.grapheme_targets = grapheme_targets
        self.text_config = text_config or TextConfig()
        self.graphemes_to_index = {grapheme: i for i, grapheme in enumerate(self.graphemes)}
        self.tokens_to_index = {token: i for i, token in enumerate(self.tokens)}
        self.target_index = self.graphemes_to_index if grapheme_targets else self.tokens_to_index
        self.producible = set(self.target_index)
        if grapheme_targets:
            self.producible &= set("".join(self.tokens))
        alphabet = "".join(lexicon or [*self.tokens, *self.aliases])
        known = [mark for mark in APOSTROPHES if mark in alphabet]
        self._apostrophes = {mark: known[0] for mark in APOSTROPHES if known and mark not in known}
        spellings = list((lexicon or {}).values())
        # wav2letter's lexicons end each word with the separator, and those of phones have none.
        self._separator_last = bool(spellings) and all(s[-1] == WORDSEP for s in spellings)
        self._separator_absent = WORDSEP in self.tokens_to_index and not any(
            WORDSEP in token for spelling in spellings for token in spelling
        )

    @classmethod
    def from_config(
        cls,
        config: DataConfig,
        characters: Iterable[str],
        grapheme_targets: bool = False,
        pieces: PieceModel | None = None,
        published: list[str] | None = None,
    ) -> "Preprocessor":
        """Build a tokeniser for the training text's `characters`, which include its tags.

        `pieces` were learned from that text. `published` are the tokens of a model's own head.
        """
        units = {WORDSEP if unit == " " else unit for unit in characters}
        append_wordsep = config.append_wordsep
        if append_wordsep is None:
            # fairseq's letter targets end every word with the separator, the last one too. Its
            # dictionaries open with four fixed entries, of which `published` lacks the blank.
            head = published or []
            append_wordsep = head[1:3] == ["</s>", "<unk>"] and WORDSEP in head
        if config.prepend_wordsep or append_wordsep or config.lexicon:
            units.add(WORDSEP)
        graphemes = set("".join(units))
        table = TokenTable(pieces.pieces if pieces else sorted(units))
        if config.tokens:
            pieces = PieceModel.read(path := Path(config.tokens))
            table = TokenTable(pieces.pieces) if pieces else read_tokens(path, config.text)
        if published:
            if pieces or config.lexicon:
                raise InputError(
                    "A published head spells words letter by letter. Remove data.num_pieces, "
                    "data.tokens and data.lexicon, or train a new head."
                )
            if are_phones(published):  # `characters` are then the training text's phones.
                units = {WORDSEP + unit for unit in units - {WORDSEP}}
                units -= {unicode_form(token, config.text) for token in published}
            table = extend_tokens(published, units, table if config.tokens else None)
        if config.subword_sampling and (not pieces or config.lexicon):
            raise InputError(
                "data.subword_sampling needs a sentencepiece model as data.tokens, or "
                "data.num_pieces, and no lexicon."
            )
        lexicon = read_lexicon(Path(config.lexicon), table, config.text) if config.lexicon else None
        if published and are_phones(published):
            lexicon = {unicode_form(t[1:], config.text): [t] for t in table.tokens if t != WORDSEP}
        settings = config.prepend_wordsep, grapheme_targets, config.text, append_wordsep
        return cls(table, sorted(graphemes), lexicon, pieces, *settings)

    @property
    def names(self) -> list[str]:
        """The tokens as a file lists them."""
        return self.tokens

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    def spell(self, text: str, sampling: Sampling | None = None) -> list[str]:
        """Split a normalised transcript into units, including those that the alphabet lacks."""
        text = self.unify_apostrophes(text)
        if self.grapheme_targets or not (self.lexicon or self.pieces):
            units = self._letters(text)
        elif self.lexicon:
            units = [unit for word in text.split() for unit in self._spell_word(word, self.lexicon)]
        elif self.pieces:
            units = self.pieces.sample(text, *sampling) if sampling else self.pieces.encode(text)
        if self.aliases and not self.grapheme_targets:
            units = [self.aliases.get(unit, unit) for unit in units]
        if self.append_wordsep and units and units[-1] != WORDSEP:
            units = [*units, WORDSEP]
        return [WORDSEP, *units] if self.prepend_wordsep else units

    def unify_apostrophes(self, text: str) -> str:
        """Write each form of the apostrophe that the tokens lack as the form that they have."""
        for missing, known in self._apostrophes.items():
            text = text.replace(missing, known)
        return text

    def encode(self, text: str, sampling: Sampling | None = None) -> Tensor:
        return self.indices_of(self.spell(text, sampling))

    def indices_of(self, units: Sequence[str]) -> Tensor:
        """Return the target for these units, leaving out those that the alphabet lacks."""
        index = self.target_index
        return torch.tensor([index[unit] for unit in units if unit in index], dtype=torch.long)

    def unknown(self, text: str) -> list[str]:
        """Return the units of a normalised transcript that the model cannot produce."""
        return [unit for unit in self.spell(text) if unit not in self.producible]

    def reference(self, text: str) -> str:
        """Return what a faultless model would write for a normalised transcript."""
        text = self.unify_apostrophes(text)
        if self.pieces and not self.lexicon and not self.grapheme_targets:
            return self.pieces.rewrite(text) if self.text_config.version > 1 else text
        if self.pieces or not (self.lexicon or self.aliases):
            return text
        return as_words("".join(self.spell(text)))

    def to_index(self, text: str) -> Tensor:
        units = self.spell(normalise(text, self.text_config))
        if unknown := [unit for unit in units if unit not in self.target_index]:
            raise InputError(f"{unknown[0]!r} in {text!r} is not among the tokens. Add it there.")
        return self.indices_of(units)

    def to_text(self, indices: Iterable[int]) -> str:
        units = self.graphemes if self.grapheme_targets else self.tokens
        return "".join(units[i] for i in indices).strip(WORDSEP)

    def tokens_to_text(self, indices: Iterable[int]) -> str:
        return "".join(self.tokens[i] for i in indices).strip(WORDSEP)

    def decode(self, indices: Iterable[int]) -> str:
        return as_words(self.tokens_to_text(indices))

    def save(self, folder: Path) -> None:
        for name, content in self.files().items():
            write_atomically(folder / name, content)

    def files(self) -> dict[str, str | bytes]:
        """Return the files that `load` needs, and plain lists of tokens and words for others."""
        files: dict[str, str | bytes] = {"tokens.txt": "".join(f"{t}\n" for t in self.names)}
        if self.lexicon:
            lines = (f"{word} {' '.join(spelling)}\n" for word, spelling in self.lexicon.items())
            files["lexicon.txt"] = "".join(lines)
        if self.pieces:
            files["tokens.model"] = self.pieces.serialised
        return files | {SETTINGS_FILE: json.dumps(self.settings(), ensure_ascii=False)}

    def settings(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "tokens": self.tokens,
            "aliases": self.aliases,
            "graphemes": self.graphemes,
            "lexicon": self.lexicon,
            "sentencepiece": bool(self.pieces),
            "prepend_wordsep": self.prepend_wordsep,
            "append_wordsep": self.append_wordsep,
            "grapheme_targets": self.grapheme_targets,
            "normalisation": self.text_config.stored(),
        }

    @classmethod
    def load(cls, folder: Path) -> "Preprocessor":
        with stored_json(folder / SETTINGS_FILE, FORMAT_VERSION) as saved:
            lexicon = saved["lexicon"] or None
            if lexicon and saved["version"] == 1:
                rows = (line.split() for _, line in read_lines(folder / "lexicon.txt"))
                lexicon = {word: spelling for word, *spelling in rows}
            path = folder / "tokens.model"
            pieces = PieceModel.read(path) if saved["sentencepiece"] else None
            # A model that is cut between two pieces still parses.
            if saved["sentencepiece"] and not (pieces and pieces.pieces == saved["tokens"]):
                raise InputError(f"{path} is missing or damaged. Copy the run folder again.")
            return cls(
                TokenTable(saved["tokens"], saved["aliases"]),
                saved["graphemes"],
                lexicon,
                pieces,
                saved["prepend_wordsep"],
                saved["grapheme_targets"],
                TextConfig.from_stored(saved["normalisation"]),
                saved.get("append_wordsep", False),
            )

    def _spell_word(self, word: str, lexicon: dict[str, list[str]]) -> list[str]:
        if word not in lexicon:
            letters = self._letters(word)
            return [*letters, WORDSEP] if self._separator_last else [WORDSEP, *letters]
        return [WORDSEP, *lexicon[word]] if self._separator_absent else lexicon[word]

    def _letters(self, text: str) -> list[str]:
        """Spell a text. A tag is one unit, unless the tokens lack it and have all its letters."""
        if self.grapheme_targets or self.text_config.tags != "token" or not TAG.search(text):
            return list(text.replace(" ", WORDSEP))
        units: list[str] = []
        for unit in letters_and_tags(text):
            is_token = unit in self.tokens_to_index or unit in self.aliases
            units += list(unit) if not is_token and self.producible.issuperset(unit) else [unit]
        return [WORDSEP if unit == " " else unit for unit in units]


def are_phones(published: Sequence[str]) -> bool:
    """Return True if each of a published head's tokens is a word of its own."""
    return all(token.startswith(WORDSEP) for token in published)
