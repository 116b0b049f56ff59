"""Find the speech in a recording, and cut it into windows."""
