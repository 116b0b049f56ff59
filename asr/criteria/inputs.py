"""Check and pad the arguments of the criteria. The native kernels trust what comes out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asr.criteria.targets import PackedTargets


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting, except towards the host, where the data is read at once."""
    return tensor.to(device, non_blocking=device.type != "cpu")


def checked_lengths(emissions: Tensor, lengths: Tensor | None) -> Tensor:
    """Frames an utterance, as a long tensor [batch] on the emissions' device."""
    if emissions.dim() != 3 or not emissions.is_floating_point() or not emissions.shape[2]:
        raise ValueError(
            "Emissions must be floats of shape [batch, frames, classes], "
            f"not {emissions.dtype} of shape {list(emissions.shape)}."
        )
    batch, frames, _ = emissions.shape
    if lengths is None:
        return torch.full((batch,), frames, device=emissions.device)
    lengths = torch.as_tensor(lengths)
    if lengths.shape != (batch,) or lengths.is_floating_point():
        raise ValueError(
            f"lengths must be {batch} whole numbers of frames, "
            f"not {lengths.dtype} of shape {list(lengths.shape)}."
        )
    return to_device(_within(lengths.long(), frames, "lengths"), emissions.device)


def padded_targets(
    emissions: Tensor, targets: Sequence[Tensor], blank: int | None = None
) -> tuple[Tensor, Tensor]:
    """Labels [batch, longest or 1], padded with zeros, and their counts, on the device."""
    batch, _, classes = emissions.shape
    if len(targets) != batch:
        raise ValueError(f"There are {len(targets)} targets for a batch of {batch} utterances.")
    if not isinstance(targets, PackedTargets):
        targets = PackedTargets(targets)
    padded, used = targets.padded, targets.classes
    if used is None:
        padded = _within(padded, classes - 1, "targets")
    elif used and not 0 <= min(used) <= max(used) < classes:
        raise ValueError(f"targets span {min(used)}..{max(used)}, outside 0..{classes - 1}.")
    elif blank in used:
        raise ValueError(f"A target holds the blank, class {blank}.")
    return to_device(padded, emissions.device), to_device(targets.counts, emissions.device)


def _within(values: Tensor, highest: int, name: str) -> Tensor:
    """Refuse values outside 0..highest. Those on a device are checked there, without a wait."""
    if not values.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(((values >= 0) & (values <= highest)).all(), f"{name} out of range")
        return values.clamp(0, highest).contiguous()
    array = values.numpy()
    if array.size and (array.min() < 0 or array.max() > highest):
        raise ValueError(f"{name} span {array.min()}..{array.max()}, outside 0..{highest}.")
    return values.contiguous()
