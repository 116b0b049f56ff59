"""Estimate, read and score n-gram language models."""
