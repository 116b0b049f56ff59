"""The defaults that a command's flag shares with the Python library."""

CHUNK_SECONDS = 0.64  # The audio that a streaming model takes at a time.
PAUSE_SECONDS = 0.8  # The pause that ends an utterance in a stream.
ADAPTING_MINUTES = 60
NUM_PIECES = 1000
TIMEOUT_SECONDS = 600
