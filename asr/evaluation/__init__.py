"""Score a split over all ranks, tune a search, and write the results."""
