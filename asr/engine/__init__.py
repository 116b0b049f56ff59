"""Ranks, the training step and loop, checkpoints and timers."""
