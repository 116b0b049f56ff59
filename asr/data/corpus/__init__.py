"""The index of a corpus, and the splits that are made of it."""
