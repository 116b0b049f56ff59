"""Many runs of one config: which to make, how to run them, and what they gave."""
