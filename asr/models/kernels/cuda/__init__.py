"""These Triton kernels of the fused layers fill the outputs that `operators.py` allocates.

None uses atomics: each program writes partial sums for the parameters' gradients, which are then
added in a fixed order. Masked loads and stores keep the padding out.
"""

from asr.models.kernels.cuda import (
    activation,
    convolution,
    depthwise,
    frame_norm,
    positions,
    utterance_norm,
)

__all__ = ["activation", "convolution", "depthwise", "frame_norm", "positions", "utterance_norm"]
