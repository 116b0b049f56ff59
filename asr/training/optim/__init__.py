"""The optimisers and the schedule, which turn gradients into updates."""
