"""All that hangs on the loop."""
