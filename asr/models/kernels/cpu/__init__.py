"""These numba kernels of the fused layers fill the outputs that `operators.py` allocates.

Threads take whole utterances. A frame is widened to float32 once, and then stays in the cache.
"""

from asr.models.kernels.cpu import activation, convolution, frame_norm, positions, utterance_norm

__all__ = ["activation", "convolution", "frame_norm", "positions", "utterance_norm"]
