"""What the numba kernels of the criteria and the models have in common."""
