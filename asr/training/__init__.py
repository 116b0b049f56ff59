"""Train a task: the step, the loop, and all that they need."""
