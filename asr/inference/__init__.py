"""Put a finished model to use: transcribe, align, export and convert."""
