"""What the numba and Triton kernels of the criteria and the models have in common."""
