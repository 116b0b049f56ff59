"""Train speech recognisers. docs/library.md lists the public names."""
