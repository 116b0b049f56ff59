"""Compile every Triton kernel ahead of time for A100 (sm_80) and H100 (sm_90). No GPU is needed.

The criteria are called on tensors without data, with each launch turned into a compilation, so the
kernels are compiled with exactly the arguments that training gives them.
"""

import os
import re
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from asr.criteria.kernels import MAX_GPU_LABELS, cuda
from asr.criteria.lattice import Lattice, chain

_SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}
_CASES = [(30, 20, torch.float32), (80, 200, torch.bfloat16), (1000, MAX_GPU_LABELS, torch.float16)]


def compile_instead_of_launching(
    kernel: Any, *values: Any, grid: Any, warmup: bool, **options: int
) -> None:
    arguments = list(zip(kernel.params, values, strict=True))
    signature = {p.name: "constexpr" if p.is_constexpr else mangle_type(v) for p, v in arguments}
    constants = {p.name: v for p, v in arguments if p.is_constexpr}
    for capability, available in _SHARED_MEMORY_BYTES.items():
        source = ASTSource(kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        if compiled.metadata.shared > available:
            raise SystemExit(f"{name} needs {compiled.metadata.shared} bytes of shared memory.")
        size = len(compiled.asm["cubin"])
        atomics = len(re.findall(r"\b(atom|red)\.", compiled.asm["ptx"]))
        print(f"sm_{capability} {name} {constants}: {size} bytes, {atomics} atomics")


def main() -> None:
    JITFunction.run = compile_instead_of_launching
    for classes, longest, dtype in _CASES:
        with torch.device("meta"):
            emissions = torch.empty(2, 3, classes, dtype=dtype, requires_grad=True)
            transitions = torch.empty(classes + 1, classes)
            labels, lengths = torch.empty(2, longest).long(), torch.empty(2).long()
        cuda.ctc(emissions, labels, lengths, lengths, classes - 1).sum().backward()
        cuda.asg(emissions, transitions, labels, lengths, lengths).sum().backward()
        lattice = Lattice.stack([chain([0] * longest, blank=None)] * 2)
        arcs = transitions.new_empty(lattice.sources.shape)
        cuda.sum_lattice(emissions.float(), arcs, lattice, lengths)
        cuda.collapse(cuda.asg_viterbi(emissions, transitions, lengths), lengths, -1)


if __name__ == "__main__":
    main()
