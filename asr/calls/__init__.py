"""Training and evaluating as calls from Python."""
