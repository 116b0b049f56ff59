"""Hold a backend to the reference on a tiny ragged batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from asr.criteria.kernels import reference
from asr.criteria.lattice import Lattice, chain

if TYPE_CHECKING:
    from asr.criteria.kernels import Backend


def check_against_reference(backend: Backend, device: torch.device) -> None:
    """Raise AssertionError if any result of the backend differs from the reference's."""
    # The first use may well be under no_grad or autocast.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        expected = _results(reference, torch.device("cpu"))
        torch.testing.assert_close(_results(backend, device), expected, rtol=1e-3, atol=1e-4)


def _results(backend: Backend, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    emissions = torch.randn(3, 7, 5, generator=generator).to(device).requires_grad_()
    transitions = torch.randn(6, 5, generator=generator).to(device).requires_grad_()
    labels = torch.tensor([[0, 1, 1], [2, 0, 0], [3, 2, 1]], device=device)
    counts = torch.tensor([3, 1, 3], device=device)
    lengths = torch.tensor([7, 4, 2], device=device)
    weights = torch.tensor([1.0, 0.5, 2.0], device=device)

    ctc = backend.ctc(emissions, labels, counts, lengths, 4)
    asg = backend.asg(emissions, transitions, labels, counts, lengths)
    asg_gradients = torch.autograd.grad(asg, [emissions, transitions], weights)
    paths = backend.asg_viterbi(emissions.detach(), transitions.detach(), lengths)
    collapsed, num_collapsed = backend.collapse(paths, lengths, 4)
    lattice = Lattice.stack([chain(each, blank=4) for each in ([0, 1, 1], [2], [3])])
    arcs = torch.randn(lattice.sources.shape, generator=generator).to(device).requires_grad_()
    spelled = backend.sum_lattice(emissions, arcs, lattice, lengths)
    lattice_gradients = torch.autograd.grad(spelled, [emissions, arcs], weights.double())
    results = {
        "lattice": spelled,
        "lattice scores gradient": lattice_gradients[0],
        "lattice arcs gradient": lattice_gradients[1],
        "ctc": ctc,
        "ctc gradient": torch.autograd.grad(ctc, emissions, weights)[0],
        "asg": asg,
        "asg emissions gradient": asg_gradients[0],
        "asg transitions gradient": asg_gradients[1],
        "viterbi": paths,
        "collapsed": collapsed,
        "collapsed lengths": num_collapsed,
    }
    return {name: value.detach().cpu() for name, value in results.items()}
