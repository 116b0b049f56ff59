"""Hand a run to other runtimes. docs/export.md gives the formats."""
