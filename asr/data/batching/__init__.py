"""Load examples, plan an epoch's batches, and deliver them to a rank."""
