"""Check and improve a corpus."""
