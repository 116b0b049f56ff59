"""Export a run for other runtimes. docs/export.md gives the formats."""
