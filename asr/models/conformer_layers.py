"""The conformer's subsampling and its blocks.

Given a `StreamState`, each takes one chunk of a stream, and keeps there what later chunks need.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models import kernels
from asr.models.base import Mask, convolved_size, zero_padding
from asr.models.layers import cast_together, convolve
from asr.support.stream_state import Shapes, StreamState

_TIME_STRIDES = {1: (1, 1), 2: (2, 1), 3: (3, 1), 4: (2, 2), 6: (2, 3), 8: (2, 2, 2)}
# In bf16 a CPU's fused attention takes nearly twice as long as plain products, which are used while
# their quadratic memory is small.
_MOST_UNFUSED_FRAMES = 512


class Subsampling(nn.Module):
    """3 x 3 convolutions that each halve the bins, then a projection and a norm.

    A strided convolution reads nothing beyond the frames that it replaces. If `causal`, one without
    a stride is delayed by a frame, so that it does not look ahead either.

    With `depthwise`, each convolution after the first keeps its channels apart, and a linear layer
    then mixes them (Rekesh et al., 2023).
    """

    causal = False

    def __init__(self, bins: int, channels: int, width: int, factor: int, depthwise: bool) -> None:
        super().__init__()
        if factor not in _TIME_STRIDES:
            raise ValueError(f"subsampling must be one of {list(_TIME_STRIDES)}, not {factor}.")
        self.strides = _TIME_STRIDES[factor]
        inputs = [1] + [channels] * (len(self.strides) - 1)
        self.convs = nn.ModuleList(
            nn.Conv2d(size, channels, 3, groups=size if depthwise else 1) for size in inputs
        )
        self.pointwise = nn.ModuleList(nn.Linear(size, size) for size in inputs[1:] if depthwise)
        self.state_shapes: list[tuple[int, ...]] = []
        for stride, in_channels in zip(self.strides, inputs):
            self.state_shapes.append((2 if stride == 1 else 1, bins, in_channels))
            bins = convolved_size(bins, 3, 2)
        self.projection = nn.Linear(bins * channels, width)
        self.norm = nn.LayerNorm(width)
        for layer in [*self.convs, *self.pointwise]:
            assert isinstance(layer, nn.Conv2d | nn.Linear)
            has_relu = getattr(layer, "groups", 1) == 1
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu" if has_relu else "linear")

    def forward(
        self, features: Tensor, lengths: Tensor, state: StreamState | None = None
    ) -> tuple[Tensor, torch.dtype]:
        """Map [batch, bins, frames] to [batch, frames', width]. Return the products' dtype too."""
        hidden = zero_padding(features.transpose(1, 2), lengths, time_axis=1)[..., None]
        for number, (conv, stride) in enumerate(zip(self.convs, self.strides)):
            assert isinstance(conv, nn.Conv2d)
            if state:
                hidden = convolve(
                    state.prepend_kept(hidden), conv.weight, conv.bias, (stride, 2), 0
                )
            elif self.causal and stride == 1:
                delayed = F.pad(hidden, (0, 0, 0, 0, 2, 0))
                hidden = convolve(delayed, conv.weight, conv.bias, (stride, 2), 0)
            else:
                hidden = convolve(hidden, conv.weight, conv.bias, (stride, 2))
            if number and self.pointwise:
                hidden = self.pointwise[number - 1](hidden)
            lengths = convolved_size(lengths, 3, stride)
            hidden = kernels.activate(hidden.flatten(2), None, lengths, "relu").view_as(hidden)
        return project(hidden.flatten(2), self.projection, self.norm, lengths)


def project(
    hidden: Tensor, projection: nn.Linear, norm: nn.LayerNorm, lengths: Tensor
) -> tuple[Tensor, torch.dtype]:
    """Return the first block's input, and the dtype in which matrix products are computed."""
    hidden = F.linear(hidden, projection.weight)
    wide = torch.float64 if hidden.dtype == torch.float64 else torch.float32
    return kernels.layer_norm(hidden, projection.bias, None, norm, lengths, wide)[1], hidden.dtype


class FeedForward(nn.Module):
    """The layers of a feed-forward module, which its block runs through fused kernels."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.input_norm = nn.LayerNorm(width)
        self.intermediate = nn.Linear(width, inner)
        self.output = nn.Linear(inner, width)


class NormedLinear(nn.Module):
    """A norm and the linear layer after it, which their block runs through fused kernels."""

    def __init__(self, width: int, output_size: int) -> None:
        super().__init__()
        self.input_norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, output_size)


class Attention(nn.Module):
    """Self-attention whose queries and keys are rotated by their position (Su et al., 2021)."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads, self.head_size = num_heads, width // num_heads
        self.norm = nn.LayerNorm(width)
        self.inputs = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(
        self,
        projected: Tensor,
        lengths: Tensor,
        attention_bias: Tensor,
        rotary_angles: Tensor,
        state: StreamState | None = None,
    ) -> Tensor:
        """Attend, given the product with the input weight. The block applies the output one."""
        frames, width = projected.shape[1], self.output.in_features
        if state:  # Keys are kept unrotated, so positions stay small however long the stream.
            keys_and_values = state.prepend_kept(projected[..., width:])
            earlier = keys_and_values.shape[1] - frames
            queries = F.pad(projected[..., :width], (0, 0, earlier, 0))
            projected, lengths = torch.cat([queries, keys_and_values], 2), lengths + earlier
        query, key, value = (
            part.unflatten(2, (self.num_heads, self.head_size)).transpose(1, 2)
            for part in kernels.rotary(projected, self.inputs.bias, rotary_angles, lengths)
        )
        query = query[:, :, -frames:] if state else query
        if query.is_cpu and query.dtype == torch.bfloat16 and frames <= _MOST_UNFUSED_FRAMES:
            scores = (query * self.head_size**-0.5) @ key.transpose(2, 3)
            attended = scores.add_(attention_bias).softmax(-1) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value, attention_bias)
        return attended.transpose(1, 2).flatten(2)


class Convolution(nn.Module):
    """A gated, depthwise convolution. A layer norm stands where the paper has a batch norm."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.gated = NormedLinear(width, 2 * width)
        self.depthwise = nn.Conv1d(width, width, kernel_size, groups=width)
        self.output = NormedLinear(width, width)

    def forward(
        self,
        projected: Tensor,
        lengths: Tensor,
        chunk_frames: int = 0,
        state: StreamState | None = None,
    ) -> Tensor:
        """Gate, convolve and normalise. The block applies the input and output weights."""
        taps, gate_bias = self.depthwise.weight.squeeze(1), self.gated.linear.bias
        if state:  # Kept with their bias, the zeros before a stream are zeros after the gate too.
            joined, reach = state.prepend_kept(projected + gate_bias), taps.shape[1] // 2
            no_bias = torch.zeros_like(gate_bias)
            mixed = kernels.gated_convolution(joined, no_bias, taps, lengths + reach)[:, reach:]
        elif chunk_frames:
            mixed = _convolve_in_chunks(projected, gate_bias, taps, lengths, chunk_frames)
        else:
            mixed = kernels.gated_convolution(projected, gate_bias, taps, lengths)
        bias, norm, dtype = self.depthwise.bias, self.output.input_norm, projected.dtype
        return kernels.layer_norm(mixed, bias, None, norm, lengths, dtype, silu=True)[1]


def _convolve_in_chunks(
    projected: Tensor, bias: Tensor, taps: Tensor, lengths: Tensor, chunk_frames: int
) -> Tensor:
    """Convolve so that taps that look ahead stop at the end of their chunk (Li et al., 2023)."""
    frames, size = projected.shape[1], taps.shape[1]
    looks_ahead = torch.arange(size, device=taps.device) > size // 2
    behind = kernels.gated_convolution(projected, bias, taps * ~looks_ahead, lengths)

    num_chunks = (frames + chunk_frames - 1) // chunk_frames
    starts = torch.arange(num_chunks, device=lengths.device) * chunk_frames
    chunk_lengths = (lengths[:, None] - starts).clamp(0, chunk_frames).flatten()
    padded = F.pad(projected, (0, 0, 0, num_chunks * chunk_frames - frames))
    chunks = padded.view(-1, chunk_frames, padded.shape[2])
    ahead = kernels.gated_convolution(chunks, bias, taps * looks_ahead, chunk_lengths)
    return behind + ahead.view(len(behind), -1, behind.shape[2])[:, :frames]


class ConformerBlock(nn.Module):
    """Feed-forward, attention, convolution and feed-forward modules, each added to its input.

    Each is a norm and two linear layers with something between them. Matrix products alternate with
    fused layers, which add the biases too: the one after a module also takes the next one's norm.
    """

    num_masks = 6

    def __init__(self, width: int, num_heads: int, expansion: int, kernel_size: int) -> None:
        super().__init__()
        self.first = FeedForward(width, expansion * width)
        self.attention = Attention(width, num_heads)
        self.convolution = Convolution(width, kernel_size)
        self.second = FeedForward(width, expansion * width)
        self.norm = nn.LayerNorm(width)
        # Each module starts small, or together they drown the audio and training stalls on blanks.
        for last in self._linear_layers()[1::2]:
            for parameter in last.parameters():
                parameter.detach().mul_(0.1)

    def forward(
        self,
        hidden: Tensor,
        lengths: Tensor,
        attention_bias: Tensor,
        rotary_angles: Tensor,
        masks: Sequence[Mask],
        chunk_frames: int = 0,
        state: StreamState | None = None,
    ) -> Tensor:
        """Run the block. Products use `attention_bias`'s dtype, and residuals `hidden`'s."""
        layers, dtype = self._linear_layers(), attention_bias.dtype
        weights = dict(zip(layers, cast_together([layer.weight for layer in layers], dtype)))
        # Under torch.export, each access to a layer may give a new object, which is no key above.
        first_in, first_out, attention_in, attention_out = layers[:4]
        convolution_in, convolution_out, second_in, second_out = layers[4:]

        def product(layer: nn.Linear, inputs: Tensor) -> Tensor:
            return F.linear(inputs, weights[layer])

        def feed_forward(layer: nn.Linear, normed: Tensor, mask: Mask) -> Tensor:
            return kernels.activate(product(layer, normed), layer.bias, lengths, "silu", mask)

        def add(
            layer: nn.Linear, inner: Tensor, mask: Mask, scale: float, norm: nn.Module
        ) -> tuple[Tensor, Tensor]:
            update, out_dtype = product(layer, inner), hidden.dtype if norm is self.norm else dtype
            return kernels.layer_norm(
                update, layer.bias, hidden, norm, lengths, out_dtype, mask, scale
            )

        first, second = self.first, self.second
        attention, convolution = self.attention, self.convolution
        hidden, normed = kernels.layer_norm(hidden, None, None, first.input_norm, lengths, dtype)

        inner = feed_forward(first_in, normed, masks[0])
        hidden, normed = add(first_out, inner, masks[1], 0.5, attention.norm)

        projected = product(attention_in, normed)
        inner = attention(projected, lengths, attention_bias, rotary_angles, state)
        hidden, normed = add(attention_out, inner, masks[2], 1.0, convolution.gated.input_norm)

        inner = convolution(product(convolution_in, normed), lengths, chunk_frames, state)
        hidden, normed = add(convolution_out, inner, masks[3], 1.0, second.input_norm)

        inner = feed_forward(second_in, normed, masks[4])
        return add(second_out, inner, masks[5], 0.5, self.norm)[1]

    def state_shapes(self, left_frames: int) -> Shapes:
        width, _, size = self.convolution.depthwise.weight.shape
        return [(left_frames, 2 * width), (size // 2, 2 * width)]

    def _linear_layers(self) -> list[nn.Linear]:
        first, second, attention = self.first, self.second, self.attention
        return [
            *(first.intermediate, first.output, attention.inputs, attention.output),
            *(self.convolution.gated.linear, self.convolution.output.linear),
            *(second.intermediate, second.output),
        ]
