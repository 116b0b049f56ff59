"""Decode the scores of frames into tokens and timed words, with a beam and a language model."""
