"""Cut recordings into overlapping windows, and join what the model finds in them."""
