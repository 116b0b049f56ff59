"""Compile every Triton kernel ahead of time for A100 (sm_80) and H100 (sm_90). No GPU is needed.

Models and criteria run on tensors without data, with each launch turned into a compilation, so the
kernels are compiled with the arguments that training gives them.
"""

import os
import re
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from launch_tracing import AsOnAGpu, counting, kernel_name
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from asr.criteria.kernels import MAX_LABELS, cuda, rnnt_parts
from asr.criteria.lattice import Lattice, chain
from asr.models import TDS, Conformer, Model

_SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}
_CASES = [(30, 20, torch.float32), (80, 200, torch.bfloat16), (1000, MAX_LABELS, torch.float16)]

_compiled: set[str] = set()


def compile_launch(kernel: Any, values: tuple[Any, ...], options: dict[str, Any]) -> None:
    arguments = list(zip(kernel.params, values, strict=True))
    constants = {p.name: v for p, v in arguments if p.is_constexpr or v is None}
    signature = {
        p.name: "constexpr" if p.name in constants else mangle_type(v) for p, v in arguments
    }
    # As at a real launch, these let the compiler load and store whole vectors.
    aligned = {
        (p.num,): [["tt.divisibility", 16]]
        for p, v in arguments
        if p.name not in constants and not p.do_not_specialize
        if isinstance(v, torch.Tensor) or (isinstance(v, int) and v % 16 == 0)
    }
    name = kernel_name(kernel)
    if (variant := repr([name, signature, constants, aligned])) in _compiled:
        return
    _compiled.add(variant)
    for capability, available in _SHARED_MEMORY_BYTES.items():
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        if compiled.metadata.shared > available:
            raise SystemExit(f"{name} needs {compiled.metadata.shared} bytes of shared memory.")
        size = len(compiled.asm["cubin"])
        atomics = len(re.findall(r"\b(atom|red)\.", compiled.asm["ptx"]))
        print(f"sm_{capability} {name} {constants}: {size} bytes, {atomics} atomics")


def run_criteria(classes: int, longest: int, dtype: torch.dtype) -> None:
    with torch.device("meta"):
        emissions = torch.empty(2, 3, classes, dtype=dtype, requires_grad=True)
        transitions = torch.empty(classes + 1, classes, requires_grad=True)
        labels, lengths = torch.empty(2, longest).long(), torch.empty(2).long()
    cuda.ctc(emissions, labels, lengths, lengths, classes - 1).sum().backward()
    cuda.asg(emissions, transitions, labels, lengths, lengths).sum().backward()
    lattice = Lattice.stack([chain([0] * longest, blank=None)] * 2).packed(with_exits=True)
    cuda.sum_lattice(
        emissions.float(), transitions.new_empty(lattice.sources.shape), lattice, lengths
    )
    cuda.collapse(cuda.asg_viterbi(emissions.detach(), transitions.detach(), lengths), lengths, -1)


def run_transducers(classes: int, longest: int, dtype: torch.dtype) -> None:
    with torch.device("meta"):
        shapes = (2, 3, 640), (2, longest, 640), (classes, 640), (classes,)
        inputs = (torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes)
        joiner = rnnt_parts.Joiner(*inputs)
        labels, lengths = torch.empty(2, longest).long(), torch.empty(2).long()
    for durations in (0, 5):
        rnnt_parts.loss(cuda, joiner, labels, lengths, lengths, durations).sum().backward()


def run_model(model: Model, dtype: torch.dtype) -> None:
    with AsOnAGpu(dtype):
        emissions = model.to("meta")(torch.empty(2, 80, 64, device="meta"))[0]
    emissions.sum().backward()


def main() -> None:
    with counting(compile_launch):
        for case in _CASES:
            run_criteria(*case)
        run_transducers(30, 20, torch.float32)
        run_transducers(1000, MAX_LABELS, torch.bfloat16)
        run_model(TDS(80, 30, [{"channels": 8, "num_blocks": 1}], 11, 0.1), torch.bfloat16)
        run_model(
            Conformer(80, 30, width=512, num_layers=1, num_heads=8, depthwise_subsampling=True),
            torch.bfloat16,
        )
        run_model(Conformer(80, 30, width=144, num_layers=1, kernel_size=9), torch.float16)


if __name__ == "__main__":
    main()
