"""Text: normalisation, tokens, lexicons and error counts."""

from asr.text.normalise import WORDSEP, normalise
from asr.text.preprocessor import Preprocessor

__all__ = ["WORDSEP", "Preprocessor", "normalise"]
