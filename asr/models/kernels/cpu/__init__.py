"""The fused layers as numba kernels. Each fills the outputs that `operators.py` gives it.

Threads take whole utterances. A frame is widened to float32 once, and then stays in the cache.
"""

from asr.models.kernels.cpu.activation import activate, activate_backward
from asr.models.kernels.cpu.convolution import gated_convolution, gated_convolution_backward
from asr.models.kernels.cpu.frame_norm import layer_norm, layer_norm_backward
from asr.models.kernels.cpu.positions import rotary, rotary_backward
from asr.models.kernels.cpu.utterance_norm import instance_norm, instance_norm_backward

__all__ = [
    "activate",
    "activate_backward",
    "gated_convolution",
    "gated_convolution_backward",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "rotary",
    "rotary_backward",
]
