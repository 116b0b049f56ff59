"""Find the times of a known text's words from the scores of each class at each frame."""
