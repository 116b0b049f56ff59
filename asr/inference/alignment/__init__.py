"""Find the words of a known text in a recording."""
