"""The Triton kernels where they pass their self-check, and the reference where they do not."""

from typing import Any

from torch import Tensor

from asr.criteria.kernels import reference, self_check
from asr.criteria.lattice import PackedLattice
from asr.support.native import gpu

# A Triton program keeps a whole target's states in its registers.
MAX_LABELS = 4095


def ctc(logits: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor, blank: int) -> Tensor:
    return _backend("ctc", logits, labels.shape[1]).ctc(logits, labels, counts, lengths, blank)


def asg(
    emissions: Tensor, transitions: Tensor, labels: Tensor, counts: Tensor, lengths: Tensor
) -> Tensor:
    backend = _backend("asg", emissions, labels.shape[1])
    return backend.asg(emissions, transitions, labels, counts, lengths)


def sum_paths(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    return _backend("sum_paths", emissions).sum_paths(emissions, transitions, lengths)


def sum_lattice(scores: Tensor, arcs: Tensor, lattice: PackedLattice, lengths: Tensor) -> Tensor:
    backend = _backend("sum_lattice", scores, arcs.shape[2])
    return backend.sum_lattice(scores, arcs, lattice, lengths)


def asg_viterbi(emissions: Tensor, transitions: Tensor, lengths: Tensor) -> Tensor:
    return _backend("asg_viterbi", emissions).asg_viterbi(emissions, transitions, lengths)


def collapse(paths: Tensor, lengths: Tensor, dropped: int) -> tuple[Tensor, Tensor]:
    return _backend("collapse", paths).collapse(paths, lengths, dropped)


def _backend(name: str, scores: Tensor, width: int = 1) -> Any:
    """`width` is the number of labels or states that a row has room for."""
    if width > MAX_LABELS:
        gpu.fall_back(name, f"a target has over {MAX_LABELS:,} labels. Lower data.max_duration.")
        return reference

    def check() -> None:
        self_check.check(name, _triton(), scores, width)

    is_sound = gpu.is_sound(name, scores, lambda: self_check.variant_of(name, scores, width), check)
    return _triton() if is_sound else reference


def _triton() -> Any:
    from asr.criteria.kernels import cuda

    return cuda
