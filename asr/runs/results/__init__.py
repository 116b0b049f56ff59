"""What a run has scored, and what a report shows of it."""
