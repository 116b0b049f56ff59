"""A task is what is learned and how it is decoded. It owns the model, the head and the loss."""
