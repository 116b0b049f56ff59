"""RNN-T and TDT on every backend: against brute force, torchaudio and transformers."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from asr.criteria import rnnt, rnnt_loss, tdt_loss
from asr.criteria.kernels import cpu, reference, rnnt_parts, self_check
from asr.criteria.kernels.cpu import rnnt_joiner
from tests.helpers import BACKENDS


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """The losses take this backend, with tiles and chunks so small that a batch has several."""
    backend = {"numba": cpu, "reference": reference}.get(request.param)
    if not backend:
        pytest.importorskip("triton")
        if request.param == "triton" and torch.cuda.is_available():
            pytest.skip("with a GPU, the kernels are compiled rather than interpreted")
        from asr.criteria.kernels import cuda as backend

        monkeypatch.setattr("asr.criteria.kernels.cuda.rnnt_joiner._CHUNK_BYTES", 2**16)
    monkeypatch.setattr(rnnt, "backend_for", lambda *_: backend)
    monkeypatch.setattr(reference, "_TILE_LOGITS", 2**12)
    monkeypatch.setattr(rnnt_joiner, "_TILE_LOGITS", 1)
    monkeypatch.setattr(rnnt_joiner, "_FEWEST_CELLS", 50)
    return "cuda" if request.param == "gpu" else "cpu"


def random_case(seed, lengths, counts, classes, longest, width=8, scale=1.0):
    generator, outputs = torch.Generator().manual_seed(seed), classes + (longest and longest + 1)
    shapes = [(len(lengths), size, width) for size in (max(lengths), max(counts) + 1)]
    inputs = [torch.randn(s, generator=generator) for s in [*shapes, (outputs, width), (outputs,)]]
    inputs[2] *= scale / width**0.5
    targets = [torch.randint(classes - 1, (count,), generator=generator) for count in counts]
    return SimpleNamespace(inputs=inputs, targets=targets, lengths=lengths, longest=longest)


def with_gradients(function, inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    losses = function(*inputs)
    gradients = torch.autograd.grad(losses, inputs, torch.linspace(0.5, 2, len(losses)).to(losses))
    return [tensor.detach().cpu().double() for tensor in (losses, *gradients)]


def ours(case, device="cpu", dtype=torch.float32, **sigma):
    def losses(*inputs):
        arguments = *inputs, case.targets, torch.tensor(case.lengths)
        return (
            tdt_loss(*arguments, case.longest, **sigma) if case.longest else rnnt_loss(*arguments)
        )

    return with_gradients(losses, [tensor.to(device, dtype) for tensor in case.inputs])


def all_logits(frames, predictions, weight, bias):
    return F.linear((frames[:, :, None] + predictions[:, None]).relu(), weight, bias)


def assert_near(results, expected, tolerance=1e-4):
    for result, wanted in zip(results, expected, strict=True):
        assert (result - wanted).norm() <= tolerance * wanted.norm()


def every_path(logits, target, length, longest):
    """Yield the score of each path, from a walk over all choices."""
    classes = logits.shape[2] - (longest and longest + 1)
    tokens, durations = logits[..., :classes].log_softmax(2), logits[..., classes:].log_softmax(2)
    choices = itertools.product([0, 1], range(longest + 1)) if longest else [(0, 1), (1, 0)]
    choices = [choice for choice in choices if any(choice)]

    def walk(t, u, score):
        for writes, frames in choices:
            if u + writes <= len(target):
                step = tokens[t, u, target[u] if writes else -1]
                step = step + durations[t, u, frames] if longest else step
                if t + frames < length:
                    yield from walk(t + frames, u + writes, score + step)
                elif (t + frames, u, writes) == (length, len(target), 0):
                    yield score + step

    return walk(0, 0, 0)


@pytest.mark.parametrize("longest", [0, 1, 3])
def test_losses_and_gradients_are_those_of_all_paths(device, longest):
    case = random_case(longest, [4, 1, 3, 1], [2, 3, 0, 0], 3, longest)

    def brute_force(*inputs):
        rows = zip(all_logits(*inputs), case.targets, case.lengths)
        return -torch.stack([torch.stack([*every_path(*r, longest)]).logsumexp(0) for r in rows])

    assert_near(ours(case, device), with_gradients(brute_force, [x.double() for x in case.inputs]))


@pytest.mark.parametrize("longest", [0, 4])
def test_a_ragged_batch_has_the_losses_and_gradients_of_other_libraries(device, longest):
    case = random_case(1, [21, 9, 14], [6, 11, 1], 70, longest, width=40)
    labels = torch.nn.utils.rnn.pad_sequence(case.targets, True).int()
    sizes = torch.tensor(case.lengths).int(), torch.tensor(list(map(len, case.targets))).int()

    def theirs(*inputs):
        logits = all_logits(*inputs)
        if longest:
            loss = pytest.importorskip("transformers.loss.loss_tdt").tdt_loss
            parts = logits[..., :70], logits[..., 70:]
            return loss(*parts, labels.long(), *sizes, 69, [*range(5)], 0.05, "none")
        loss = pytest.importorskip("torchaudio.functional").rnnt_loss
        return loss(logits, labels, *sizes, reduction="none")

    sigma = {"sigma": 0.05} if longest else {}
    assert_near(ours(case, device, **sigma), with_gradients(theirs, case.inputs))


@pytest.mark.parametrize("longest", [0, 2])
def test_padding_is_never_read_and_a_nan_reaches_only_its_own_loss(device, longest):
    case = random_case(2, [7, 3], [1, 4], 5, longest)
    clean, (frames, predictions, weight, bias) = ours(case, device), case.inputs
    frames[1, 3:], predictions[0, 2:] = torch.nan, torch.nan
    torch.testing.assert_close(ours(case, device), clean, rtol=0, atol=0)
    inputs = [frames[1:, :3], predictions[1:], weight, bias]
    alone = SimpleNamespace(inputs=inputs, targets=case.targets[1:], lengths=[3], longest=longest)
    assert ours(alone, device)[0].item() == pytest.approx(clean[0][1].item(), rel=1e-6)
    frames[0, 5, 0] = torch.nan
    assert ours(case, device)[0].isnan().tolist() == [True, False]


def test_an_utterance_without_frames_has_an_infinite_loss_and_no_gradient(device):
    losses, of_frames, of_predictions, *rest = ours(
        random_case(3, [0, 0, 2], [0, 1, 1], 4, 0), device
    )
    assert losses.isinf().tolist() == [True, True, False]
    assert not of_frames[:2].any() and not of_predictions[:2].any()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in rest)


def test_half_precision_rounds_only_the_products(device):
    case = random_case(4, [12, 7], [3, 5], 20, 2, width=32)
    case.inputs = [tensor.half().float() for tensor in case.inputs]
    assert_near(ours(case, device, torch.float16), ours(case, device), 5e-3)


@pytest.mark.parametrize("longest", [0, 4])
@pytest.mark.parametrize("updates", [0, 10, 60])
def test_skipped_cells_are_many_and_change_each_gradient_by_under_1e_4(
    longest, updates, monkeypatch
):
    case = random_case(5, [60, 41], [20, 9], 30, longest, width=24, scale=2)
    optimizer = torch.optim.Adam(case.inputs, 0.1)
    for _ in range(updates):
        for tensor, gradient in zip(case.inputs, ours(case)[1:]):
            tensor.grad = gradient.float()
        optimizer.step()
    shares = []

    def counted(scores, gradient, exists):
        kept = rnnt_parts.cells_that_matter(scores, gradient, exists)
        shares.append(kept.sum() / exists.sum())
        return kept

    monkeypatch.setattr(rnnt_joiner, "cells_that_matter", counted)
    skipping = ours(case)
    monkeypatch.setattr(rnnt_joiner, "cells_that_matter", lambda scores, gradient, exists: exists)
    assert_near(skipping, ours(case), 1e-4)
    assert shares[0] < (0.7 if updates < 60 else 0.4)


def test_no_tensor_has_frames_times_labels_times_classes():
    case, sizes = random_case(6, [200] * 2, [40] * 2, 1000, 4), []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        ours(case)
    assert 0 < max(sizes) <= 2**20 < 2 * 200 * 41 * 1000 / 15


@pytest.mark.slow
def test_the_self_check_passes_the_kernels_and_fails_a_wrong_one(interpreted):
    from asr.criteria.kernels import cuda

    self_check.check("rnnt", cuda, torch.empty(1, 1, 16), 3)
    wrong = SimpleNamespace(rnnt_sweep=cpu.rnnt_sweep, joiner=lambda *a: 1.01 * cpu.joiner(*a))
    with pytest.raises(AssertionError):
        self_check.check("rnnt", wrong, torch.empty(1, 1, 16), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda case: case.targets[0].fill_(3), "holds the blank"),
        (lambda case: case.targets[0].fill_(4), "outside 0..3"),
        (lambda case: case.lengths.__setitem__(0, 9), "outside 0..5"),
        (lambda case: case.inputs.__setitem__(1, torch.zeros(1, 2, 8)), "needs 3"),
        (lambda case: case.inputs.__setitem__(2, torch.zeros(4, 7)), "needs a weight"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    change(case := random_case(7, [5], [2], 4, 0))
    with pytest.raises(ValueError, match=message):
        ours(case)
