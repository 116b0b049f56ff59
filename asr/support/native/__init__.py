"""These modules hold what the criteria's and the models' numba and Triton kernels share."""
