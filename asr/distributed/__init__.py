"""Start ranks, connect them, and stop them all when one fails."""
