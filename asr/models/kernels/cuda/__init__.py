"""The fused layers as Triton kernels. Each fills the outputs that `operators.py` gives it.

None uses atomics: programs write their own sums for the parameters' gradients, which are then added
in a fixed order. Masked loads and stores keep the padding out.
"""
