"""Turn a corpus into the best recogniser that this machine can make in a given time."""
