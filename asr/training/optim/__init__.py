"""From gradients to updates: the optimisers and the schedule."""
