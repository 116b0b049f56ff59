"""Put a finished run to use: transcribe, align and export."""
