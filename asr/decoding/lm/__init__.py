"""N-gram language models: estimate, read and score."""
