"""Compute power spectra. An exported graph uses only operations that every runtime has."""

import math

import torch
from torch import Tensor


def frames_of(audio: Tensor, size: int, hop: int) -> Tensor:
    """Cut audio [batch, samples] into frames [batch, frames, size]."""
    if not torch.onnx.is_in_onnx_export():
        return audio.unfold(1, size, hop)
    starts = torch.arange((audio.shape[1] - size) // hop + 1) * hop
    return audio[:, starts[:, None] + torch.arange(size)]


def mirrored(audio: Tensor, lengths: Tensor, before: int, after: int, repeats_edge: bool) -> Tensor:
    """Pad each row with its reflection at its start and at its own length."""
    indices = torch.arange(-before, audio.shape[1] + after, device=audio.device)
    last = lengths[:, None] - 1
    indices = torch.where(indices < 0, -indices - int(repeats_edge), indices)
    indices = torch.where(indices > last, 2 * last - indices + int(repeats_edge), indices)
    return audio.gather(1, indices.clamp_min(0))


def power_spectrum(frames: Tensor, fft_size: int) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        phases = torch.outer(torch.arange(frames.shape[-1]), torch.arange(fft_size // 2 + 1))
        angles = (phases % fft_size).float() * (2 * math.pi / fft_size)
        return (frames @ angles.cos()).square() + (frames @ angles.sin()).square()
    spectrum = torch.fft.rfft(frames, fft_size)
    return spectrum.real.square() + spectrum.imag.square()


def triangular_filters(hz: Tensor, corners: Tensor) -> Tensor:
    """Make triangular filters [frequencies, bins] of height one, each over three corners."""
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    rising, falling = (hz[:, None] - left) / (peak - left), (right - hz[:, None]) / (right - peak)
    return torch.minimum(rising, falling).clamp_min(0)
