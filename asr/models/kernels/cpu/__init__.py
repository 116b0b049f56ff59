"""The fused layers as numba kernels. Each fills the outputs that `operators.py` gives it.

Threads take whole utterances. A frame is widened to float32 once, and then stays in the cache.
"""
