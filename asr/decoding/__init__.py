"""Beam search, language models, alignment, and words with their times."""
