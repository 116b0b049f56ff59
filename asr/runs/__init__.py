"""The run folder: what it stores, and how a run starts from it."""
