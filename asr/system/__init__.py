"""A config made into a front end, a model and a criterion."""
