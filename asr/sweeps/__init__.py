"""Train many runs of one config, and compare their results."""
