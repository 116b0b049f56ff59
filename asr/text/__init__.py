"""Text: normalisation, tokens, lexicons and error counts."""

from asr.text.normalise import WORDSEP, normalise
from asr.text.preprocessor import Preprocessor, Tokenizer

__all__ = ["WORDSEP", "Preprocessor", "Tokenizer", "normalise"]
