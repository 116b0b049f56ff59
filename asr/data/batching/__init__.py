"""Examples, the plan of an epoch's batches, and their loader."""
