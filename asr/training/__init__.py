"""The step, the loop, and all that they need."""
