"""Choose the tokens that Whisper is told before it writes: hotwords, the language and the task."""

import importlib
import re
from collections.abc import Iterator, Sequence
from typing import Self

from asr.config import DecodeConfig
from asr.decoding.hotwords import HotwordLists
from asr.decoding.hypothesis import Hypothesis
from asr.decoding.search import BeamSearch
from asr.decoding.vocabulary import Vocabulary
from asr.support.errors import InputError
from asr.support.log import log_once
from asr.text.byte_pieces import ByteTokenizer
from asr.text.transcripts import Language

_OTHER_CODES = {"jv": "jw", "nb": "no", "fil": "tl"}  # Where Whisper differs from ISO 639.


class Prompts:
    """`language` is the run's own, and `borrowed` is told in place of any that the model lacks."""

    def __init__(
        self,
        tokenizer: ByteTokenizer,
        is_multilingual: bool,
        most_tokens: int,
        language: str | None,
        borrowed: str | None,
    ) -> None:
        self.tokenizer, self.most_tokens, source = tokenizer, most_tokens, tokenizer.source
        self.language_tokens = (
            slice(source.start + 1, source.translate) if is_multilingual else None
        )
        self._known = source.languages if is_multilingual else {"en": source.start}
        self._borrowed = borrowed and code_of(borrowed)
        if self._borrowed and self._borrowed not in self._known:
            raise InputError(f"criterion.borrowed_language is {borrowed}. {self._choices()}")
        self._usual = None if is_multilingual else Language("en", "set")
        if language:
            self._usual = Language(self._checked(language, "data.text.language"), "set")
        self.longest_text = most_tokens - len(self.prefix(None)) - 1

    def language_of(self, given: str, origin: str) -> Language | None:
        """Return the language of audio that was `given` one or not, or None to detect it."""
        if given == "auto":
            return None if self.language_tokens else self._usual
        return Language(self._checked(given, origin), "given") if given else self._usual

    def token_of(self, code: str) -> int:
        return self._known[code if code in self._known else self._borrowed or code]

    def prefix(self, code: str | None, is_timed: bool = False) -> list[int]:
        """Return the tokens that start a text. The start token stands in for a missing language."""
        source = self.tokenizer.source
        told = [self.token_of(code) if code else source.start, source.transcribe]
        timing = [] if is_timed else [source.untimed]
        return [source.start, *(told if self.language_tokens else []), *timing]

    def of_hotwords(self, phrases: Sequence[str]) -> list[int]:
        """Write hotwords as the text before the window, which may take half of all tokens."""
        tokens = self.tokenizer.encode(", ".join(dict.fromkeys(phrases))).tolist()
        if len(tokens) > (most := self.most_tokens // 2 - 1):
            raise InputError(
                f"The {len(phrases):,} hotwords take {len(tokens):,} tokens, and Whisper's prompt "
                f"holds {most}. Keep those that matter most, or fine-tune on speech that has them."
            )
        return [self.tokenizer.source.previous, *tokens] if tokens else []

    def _checked(self, written: str, origin: str) -> str:
        if (code := code_of(written)) in self._known:
            return code
        if not self._borrowed:
            raise InputError(
                f"{origin or 'language'}: this Whisper has no token for the language {written!r}. "
                f"{self._choices()} For a language that it lacks, set criterion.borrowed_language "
                "to the nearest of those."
            )
        log_once(f"Whisper lacks the language {code}, and is told {self._borrowed} in its place.")
        return code

    def _choices(self) -> str:
        return f"Give one of these: {' '.join(sorted(self._known))}."


def code_of(written: str) -> str:
    """Turn a language's name in English, or a code with or without a region, into a bare code."""
    library = importlib.import_module("transformers.models.whisper.tokenization_whisper")
    name = written.strip().lower()
    code = library.TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
    return _OTHER_CODES.get(code, code)


class PromptedSearch(BeamSearch):
    """The settings and hotwords of transformers' beam search, which runs as a window is decoded."""

    has_weights = False

    def __init__(
        self, prompts: Prompts, vocabulary: Vocabulary, config: DecodeConfig, segmented: bool
    ) -> None:
        self._prompts = prompts
        super().__init__(prompts.tokenizer.tokens, vocabulary, config, segmented)

    def best_hypotheses(
        self, greedy: Sequence[Hypothesis], ids: Sequence[str | None]
    ) -> Iterator[Hypothesis]:
        return iter(greedy)

    def with_hotwords(self, lists: HotwordLists) -> Self:
        for phrases in lists.values():  # A list that is too long is refused before any work.
            self._prompts.of_hotwords(phrases)
        return super().with_hotwords(lists)

    def tabulate(self) -> None:
        """This search has no kernels, and so no tables."""
