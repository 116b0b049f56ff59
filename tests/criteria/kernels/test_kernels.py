"""Every backend on the same cases: against brute force, PyTorch's CTC and textbook recursions."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from asr.criteria.base import padded_targets
from asr.criteria.kernels import cpu, reference, self_check
from tests.helpers import BACKENDS


class Kernels:
    """A backend with host tensors in and out."""

    def __init__(self, module, device="cpu", interpreted=False):
        self.module, self.device, self.interpreted = module, device, interpreted

    def run(self, name, emissions, transitions, targets, lengths):
        """The losses, and the gradients of a weighted sum of them."""
        inputs = [emissions] if name == "ctc" else [emissions, transitions]
        inputs = [tensor.to(self.device).clone().requires_grad_() for tensor in inputs]
        rest = [*padded_targets(inputs[0], targets), torch.tensor(lengths, device=self.device)]
        blank = [emissions.shape[2] - 1] if name == "ctc" else []
        losses = getattr(self.module, name)(*inputs, *rest, *blank)
        gradients = torch.autograd.grad(losses, inputs, weights_for(losses))
        return [tensor.detach().cpu() for tensor in (losses, *gradients)]

    def viterbi(self, emissions, transitions, lengths):
        inputs = (
            tensor.to(self.device) for tensor in (emissions, transitions, torch.tensor(lengths))
        )
        return self.module.asg_viterbi(*inputs).cpu()


@pytest.fixture(params=BACKENDS)
def kernels(request):
    if request.param in ("numba", "reference"):
        return Kernels(cpu if request.param == "numba" else reference)
    pytest.importorskip("triton")
    if request.param == "triton" and torch.cuda.is_available():
        pytest.skip("with a GPU, the kernels are compiled rather than interpreted")
    from asr.criteria.kernels import cuda

    return Kernels(cuda, "cuda") if request.param == "gpu" else Kernels(cuda, interpreted=True)


def weights_for(losses):
    return torch.linspace(0.5, 1.5, len(losses)).to(losses)


def random_case(seed, lengths, counts, classes, scale=1.0, spread=1.0):
    generator = torch.Generator().manual_seed(seed)
    emissions = scale * torch.randn(len(lengths), max(lengths), classes, generator=generator)
    transitions = spread * torch.randn(classes + 1, classes, generator=generator)
    targets = [torch.randint(classes - 1, (count,), generator=generator) for count in counts]
    return emissions, transitions, targets, lengths


def textbook_asg(emissions, transitions, target):
    """One utterance's loss, by the two recursions of Collobert et al. (2016)."""
    starts, moves, never = transitions[0], transitions[1:], emissions.new_full([1], -1e30)
    stays, advances = moves[target, target], moves[target[1:], target[:-1]]
    first, *frames = emissions.unbind()
    free = starts + first
    spelled = torch.cat([free[target[:1]], never.expand(len(target) - 1)])
    for frame in frames:
        free = frame + (moves + free).logsumexp(1)
        arrivals = torch.cat([never, spelled[:-1] + advances])
        spelled = frame[target] + torch.logaddexp(spelled + stays, arrivals)
    return free.logsumexp(0) - spelled[-1]


def textbook_viterbi(emissions, transitions):
    """Of equal scores, the lowest class wins."""
    best, pointers = transitions[0] + emissions[0], []
    for frame in emissions[1:]:
        pointers.append((transitions[1:] + best).argmax(1))
        best = frame + (transitions[1:] + best).max(1)
    path = [best.argmax()]
    for before in reversed(pointers):
        path.append(before[path[-1]])
    return path[::-1]


def in_float64(name, emissions, transitions, targets, lengths):
    inputs = [emissions.double().requires_grad_()]
    if name == "asg":
        inputs.append(transitions.double().requires_grad_())
        rows = zip(inputs[0], lengths, targets)
        losses = torch.stack([textbook_asg(row[:n], inputs[1], target) for row, n, target in rows])
    else:
        log_probs, blank = inputs[0].log_softmax(-1).transpose(0, 1), emissions.shape[2] - 1
        counts = [len(target) for target in targets]
        losses = F.ctc_loss(log_probs, torch.cat(targets), lengths, counts, blank, "none")
    return [losses.detach(), *torch.autograd.grad(losses, inputs, weights_for(losses))]


def assert_relatively_close(results, expected, tolerance):
    torch.testing.assert_close(results[0].double(), expected[0], rtol=tolerance, atol=1e-6)
    for ours, exact in zip(results[1:], expected[1:], strict=True):
        assert (ours - exact).abs().max() <= tolerance * exact.abs().max()


def spellings(path, target):
    """How many ways the path holds each of the target's labels for a frame or more."""
    cuts = itertools.combinations(range(1, len(path)), len(target) - 1) if target else []
    return sum(
        all(set(path[a:b]) == {label} for label, a, b in zip(target, (0, *cut), (*cut, len(path))))
        for cut in cuts
    )


def path_scores(emissions, transitions=None):
    frames, classes = emissions.shape
    paths = torch.tensor(list(itertools.product(range(classes), repeat=frames)))
    scores = emissions[torch.arange(frames), paths].sum(1)
    if transitions is not None:
        scores = scores + transitions[0, paths[:, 0]]
        scores = scores + transitions[1 + paths[:, 1:], paths[:, :-1]].sum(1)
    return paths.tolist(), scores


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["ctc", "asg"])
def test_losses_and_gradients_are_those_of_enumerating_every_path(kernels, name, seed):
    case = random_case(seed, [5, 1, 4, 3, 2, 5], [3, 1, 0, 2, 3, 1], classes=3, scale=2)
    emissions, transitions = (tensor.double().requires_grad_() for tensor in case[:2])
    losses = []
    for row, target, length in zip(emissions, case[2], case[3]):
        paths, scores = path_scores(row[:length], transitions if name == "asg" else None)
        if name == "ctc":
            collapsed = [[c for c, _ in itertools.groupby(path) if c != 2] for path in paths]
            ways = torch.tensor([labels == target.tolist() for labels in collapsed]).double()
        else:
            ways = torch.tensor([spellings(path, target.tolist()) for path in paths]).double()
        loss = scores.logsumexp(0) - (scores + ways.log()).logsumexp(0)
        losses.append(loss if ways.any() else torch.tensor(math.inf))
    losses = torch.stack(losses)
    inputs = [emissions] if name == "ctc" else [emissions, transitions]
    expected = [losses.detach(), *torch.autograd.grad(losses, inputs, weights_for(losses))]

    results = kernels.run(name, *case)
    assert_relatively_close(results, expected, 1e-5)
    assert results[0][4] == math.inf and not results[1][4].any()


@pytest.mark.parametrize("classes", [2, 17, 70, 200])
@pytest.mark.parametrize("name", ["ctc", "asg"])
def test_ragged_batches_match_float64(kernels, name, classes):
    case = random_case(classes, [70, 1, 33, 18, 9], [33, 1, 16, 2, 4], classes)
    assert_relatively_close(kernels.run(name, *case), in_float64(name, *case), 1e-4)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("name", ["ctc", "asg"])
@pytest.mark.slow
def test_long_and_sharp_utterances_stay_within_a_thousandth(kernels, name, scale):
    frames = 200 if kernels.interpreted else 6000
    case = random_case(1, [frames], [frames // 10], 30, scale)
    assert_relatively_close(kernels.run(name, *case), in_float64(name, *case), 1e-3)


@pytest.mark.parametrize(
    ("classes", "spread"), [(12, 3), (12, 20), (12, 200), (130, 20), (130, 200)]
)
def test_asg_is_exact_for_sharp_transitions(kernels, classes, spread):
    case = random_case(2, [40, 25], [7, 12], classes, scale=30, spread=spread)
    assert_relatively_close(kernels.run("asg", *case), in_float64("asg", *case), 1e-3)


def test_asg_over_a_thousand_classes_matches_float64(kernels):
    case = random_case(8, [4, 2], [3, 1], 1000, scale=3)
    assert_relatively_close(kernels.run("asg", *case), in_float64("asg", *case), 1e-4)


def test_the_tiny_loss_of_a_confident_model_keeps_its_digits(kernels):
    logits = 16 * F.one_hot(torch.tensor([[0, 0, 3, 1, 3, 3, 1, 2] * 4]), 4).float()
    case = logits, None, [torch.tensor([0, 1, 1, 2] * 4)], [32]
    exact = in_float64("ctc", *case)[0].item()
    assert kernels.run("ctc", *case)[0].item() == pytest.approx(exact, rel=1e-3)
    assert exact < 1e-4


@pytest.mark.parametrize("classes", [6, 130])
@pytest.mark.parametrize("name", ["ctc", "asg"])
def test_padding_is_never_read_and_nan_in_a_frame_is_never_hidden(kernels, name, classes):
    case = random_case(3, [9, 4, 0], [3, 2, 0], classes)
    clean = kernels.run(name, *case)
    case[0][1, 4:] = case[0][2] = math.nan
    torch.testing.assert_close(kernels.run(name, *case), clean, rtol=0, atol=0)
    assert clean[0][2] == 0 and not clean[1][1, 4:].any()
    case[0][0, 5, 1] = math.nan
    assert kernels.run(name, *case)[0].isnan().tolist() == [True, False, False]


@pytest.mark.parametrize("name", ["ctc", "asg"])
def test_a_class_may_be_ruled_out_with_minus_infinity(kernels, name):
    emissions, *rest = random_case(4, [12], [], 5)
    rest[1] = [torch.tensor([0, 1, 2])]
    emissions[0, 3, 1] = -1e4
    expected = in_float64(name, emissions, *rest)
    results = kernels.run(name, emissions.masked_fill(emissions == -1e4, -math.inf), *rest)
    assert_relatively_close(results, expected, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["ctc", "asg"])
def test_half_precision_input_gets_full_precision_sums(kernels, name, dtype):
    emissions, *rest = random_case(5, [50, 31], [9, 4], 8, scale=5)
    results = kernels.run(name, emissions.to(dtype), *rest)
    expected = in_float64(name, emissions.to(dtype), *rest)
    assert (results[0].dtype, results[1].dtype) == (torch.float32, dtype)
    assert_relatively_close(results[:1], expected[:1], 1e-5)
    assert_relatively_close(results, expected, 1e-2)


@pytest.mark.parametrize("name", ["ctc", "asg"])
def test_every_run_gives_the_same_bits(kernels, name):
    batch = 2 if kernels.interpreted else 24
    case = random_case(6, [40] * batch, [15] * batch, 5)
    torch.set_num_threads(2)
    try:
        torch.testing.assert_close(
            kernels.run(name, *case), kernels.run(name, *case), rtol=0, atol=0
        )
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("seed", range(4))
def test_viterbi_finds_the_best_of_all_paths(kernels, seed):
    emissions, transitions, _, lengths = random_case(seed, [6, 1, 4], [], 3, spread=2)
    for row, length, path in zip(
        emissions, lengths, kernels.viterbi(emissions, transitions, lengths)
    ):
        paths, scores = path_scores(row[:length], transitions)
        assert path.tolist() == paths[scores.argmax()] + [0] * (6 - length)


@pytest.mark.parametrize("scale", [0, 1, 100])
def test_viterbi_over_many_classes_and_ties_equals_the_textbooks(kernels, scale):
    emissions, transitions, _, lengths = random_case(7, [20, 0, 11], [], 150, scale, min(scale, 1))
    paths = kernels.viterbi(emissions, transitions, lengths)
    for row, length, path in zip(emissions.numpy(), lengths, paths.tolist(), strict=True):
        expected = textbook_viterbi(row[:length], transitions.numpy()) if length else []
        assert path == expected + [0] * (20 - length)


@pytest.mark.parametrize("dropped", [-1, 2])
def test_collapse_keeps_the_first_frame_of_each_run(kernels, dropped):
    paths = torch.randint(3, (3, 600), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([600, 0, 257])
    results = kernels.module.collapse(paths.to(kernels.device), lengths.to(kernels.device), dropped)
    for path, length, labels, count in zip(paths, lengths, *results):
        runs = itertools.groupby(path[:length].tolist())
        assert labels[:count].tolist() == [label for label, _ in runs if label != dropped]


@pytest.mark.parametrize(
    "name", ["ctc", "asg", "sum_paths", "sum_lattice", "asg_viterbi", "collapse"]
)
def test_the_self_check_passes_a_backend_and_catches_a_fault(kernels, name):
    like = torch.zeros(1, 1).long() if name == "collapse" else torch.zeros(1, 1, 5)
    like, sound = like.to(kernels.device), getattr(kernels.module, name)
    self_check.check(name, kernels.module, like, 3)

    def faulty(*arguments):
        result = sound(*arguments)
        if name == "collapse":
            return result[0], result[1] + 1
        return 1.01 * result if result.is_floating_point() else result.flip(1)

    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        self_check.check(name, SimpleNamespace(**{name: faulty}), like, 3)
