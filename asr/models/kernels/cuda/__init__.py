"""The fused layers as Triton kernels. Each fills the outputs that `operators.py` gives it.

None uses atomics: programs write their own sums for the parameters' gradients, which are then added
in a fixed order. Masked loads and stores keep the padding out.
"""

from asr.models.kernels.cuda.activation import activate, activate_backward
from asr.models.kernels.cuda.convolution import gated_convolution, gated_convolution_backward
from asr.models.kernels.cuda.frame_norm import layer_norm, layer_norm_backward
from asr.models.kernels.cuda.positions import rotary, rotary_backward
from asr.models.kernels.cuda.utterance_norm import instance_norm, instance_norm_backward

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
