"""Normalise text, turn it into tokens, and count errors."""

from asr.text.normalise import WORDSEP, normalise
from asr.text.preprocessor import Preprocessor, Tokenizer

__all__ = ["WORDSEP", "Preprocessor", "Tokenizer", "normalise"]
