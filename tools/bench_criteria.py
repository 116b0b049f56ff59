"""Time the criteria's forward and backward passes beside those of other libraries."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import bench_transducer
import torch
import torch.nn.functional as F
from benchmarking import Figure, hardware, median_seconds, report
from torch import Tensor

from asr.criteria import Transducer, asg_loss, ctc_loss, transducer
from asr.criteria.base import PackedTargets, padded_targets
from asr.criteria.kernels import reference

_PARTS = ("frames", "rnnt")
# (batch, frames, classes, target length): the highest CPU ratios for CTC and for ASG.
CPU_TARGETS = {
    (32, 250, 80, 44): (0.5, 0.6),
    (32, 750, 30, 200): (0.25, 0.15),
    (8, 200, 1000, 40): (0.8, 15),
}


def kernel_ms(function: Callable[[], object], calls: int = 10) -> float:
    """A GPU's own time for one call, without the host's launches, as in a replayed step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / calls / 1e3


def measure(shape: tuple[int, int, int, int], device: torch.device, rounds: int) -> list[Figure]:
    batch, frames, classes, target_length = shape
    torch.manual_seed(0)
    emissions = torch.randn(batch, frames, classes, device=device, requires_grad=True)
    transitions = torch.randn(classes + 1, classes, device=device, requires_grad=True)
    # Packed, as the loader's workers hand them over.
    targets = PackedTargets(list(torch.randint(classes - 1, (batch, target_length))))
    lengths = torch.full((batch,), frames)
    labels, counts = padded_targets(emissions, targets)

    def pytorch() -> Tensor:
        log_probs = emissions.log_softmax(-1).transpose(0, 1)
        sizes = torch.full((batch,), target_length)
        return F.ctc_loss(log_probs, labels, lengths, sizes, classes - 1, "none")

    def with_backward(losses: Callable[[], Tensor]) -> Callable[[], object]:
        inputs = [emissions, transitions]
        return lambda: torch.autograd.grad(losses().sum(), inputs, allow_unused=True)

    contenders: dict[str, Callable[[], Tensor]] = {
        "PyTorch": pytorch,
        "CTC": lambda: ctc_loss(emissions, targets, lengths),
        "ASG": lambda: asg_loss(emissions, transitions, targets, lengths),
    }
    on_gpu = device.type == "cuda"
    if on_gpu:
        contenders["reference"] = lambda: reference.asg(
            emissions, transitions, labels, counts, lengths.to(device)
        )
    seconds = median_seconds({k: with_backward(f) for k, f in contenders.items()}, device, rounds)

    def ratio(ours: str, baseline: str, at_most: float | None) -> Figure:
        detail = f"{seconds[ours] * 1e3:.2f} ms / {seconds[baseline] * 1e3:.2f} ms"
        name = f"{ours} / {baseline} at {shape}"
        return Figure(name, seconds[ours] / seconds[baseline], detail, at_most)

    if on_gpu:
        ours, theirs = (kernel_ms(with_backward(contenders[name])) for name in ("CTC", "PyTorch"))
        detail = f"{ours:.3f} ms / {theirs:.3f} ms"
        return [
            Figure(f"CTC's kernels / PyTorch's at {shape}", ours / theirs, detail, at_most=1 / 2),
            ratio("CTC", "PyTorch", None),
            ratio("ASG", "PyTorch", None),
            ratio("ASG", "reference", 1 / 20),
        ]
    ctc_target, asg_target = CPU_TARGETS[shape]
    return [ratio("CTC", "PyTorch", ctc_target), ratio("ASG", "PyTorch", asg_target)]


def measure_transducer(ngram: int, device: torch.device, rounds: int) -> Figure:
    """Beside the reference, which is the same recursion in plain PyTorch."""
    batch, frames, num_pieces, num_words = 8, 200, 200, 25
    rng, letters = random.Random(0), "abcdefghijklmnopqrstuvwxyz▁"
    words = ["▁" + "".join(rng.choices(letters[:-1], k=rng.randint(2, 7))) for _ in range(60)]
    parts = [word[start : start + rng.randint(2, 5)] for word in words for start in range(3)]
    tokens = list(dict.fromkeys([*letters, *words, *parts]))[:num_pieces]
    index = {letter: number for number, letter in enumerate(letters)}
    texts = ["".join(rng.choices(words, k=num_words)) for _ in range(batch)]
    targets = [torch.tensor([index[letter] for letter in text]) for text in texts]
    criterion = Transducer(tokens, index, "optional", allow_repeats=False, ngram=ngram).to(device)
    emissions = torch.randn(batch, frames, criterion.num_outputs, device=device, requires_grad=True)

    def native() -> None:
        criterion(emissions, targets).backward()

    def plain() -> None:
        with mock.patch.object(transducer, "backend_for", return_value=reference):
            native()

    seconds = median_seconds({"native": native, "plain": plain}, device, min(rounds, 5))
    name = f"reference / transducer, ngram {ngram}, at {(*emissions.shape, len(texts[0]))}"
    detail = f"{seconds['plain'] * 1e3:.1f} ms / {seconds['native'] * 1e3:.1f} ms"
    return Figure(name, seconds["plain"] / seconds["native"], detail, at_least=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--output", type=Path, help="add the figures to this JSON lines file")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    device = torch.device(args.device)
    rounds, machine = args.rounds, hardware(device)
    if "frames" in args.parts:
        figures = [figure for shape in CPU_TARGETS for figure in measure(shape, device, rounds)]
        figures += [measure_transducer(ngram, device, rounds) for ngram in (0, 1, 2)]
        report(f"(batch, frames, classes, target length) on {machine}", figures, args.output)
    if "rnnt" in args.parts:
        figures = list(bench_transducer.measure(device, rounds if device.type == "cuda" else 3))
        report(f"(batch, frames, labels, width) on {machine}", figures, args.output)


if __name__ == "__main__":
    main()
