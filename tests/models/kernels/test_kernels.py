"""The fused layers on every backend, against stock PyTorch layers on each utterance alone."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from asr.models import kernels
from asr.models.base import NO_MASK, Mask
from asr.models.kernels import self_check
from asr.models.layers import Dropout, cast_together
from tests.helpers import BACKENDS, with_dropout_keys

LENGTHS, FRAMES = [67, 1, 30, 0], 70
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    if request.param == "triton":
        request.getfixturevalue("interpreted")
    # No self-check stands between a test and a faulty kernel.
    monkeypatch.setattr(kernels, "_is_fused", lambda *_: request.param != "reference")
    return torch.device("cuda" if request.param == "gpu" else "cpu")


def as_norm(weight, bias):
    return SimpleNamespace(weight=weight, bias=bias)


def instance_norm(total, weight, bias):
    deviation = (total.var(0, unbiased=False) + 1e-5).sqrt()
    return (total - total.mean(0)) / deviation * weight + bias


def rotary(hidden, angles):
    """A turn is a product of complex numbers, whose parts are the halves of a head."""
    query, key, value = hidden.chunk(3, -1)

    def turn(vectors):
        heads = torch.complex(*vectors.unflatten(1, (-1, 2, angles.shape[1])).unbind(2))
        turned = heads * torch.exp(1j * angles[: len(hidden), None].double())
        return torch.stack([turned.real, turned.imag], 2).flatten(1)

    return turn(query), turn(key), value


def murmur_finaliser(bits):
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def dropout_factors(seeds, width, rate):
    """Stored runs continue with these masks, so they may never change."""
    steps = np.arange(FRAMES * width, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = murmur_finaliser(murmur_finaliser(seeds.numpy().astype(np.uint32))[:, None] + steps)
    is_kept = bits >> 8 >= round(rate * 2**24)
    return torch.from_numpy(is_kept / (1 - rate)).view(len(seeds), FRAMES, width)


def layers(width):
    """Each layer's inputs, its fused form on a batch, and its stock form on one utterance."""
    rows, vector = ("rows", width), ("vector", width)
    angles = torch.arange(FRAMES)[:, None] * torch.linspace(1, 0.01, width // 4)
    turns = torch.cat([angles.cos(), angles.sin()], 1)

    def norm(total, weight, bias):
        return F.layer_norm(total, [width], weight, bias)

    return {
        "relu": (
            [rows, vector],
            lambda n, m, x, b: [kernels.activate(x, b, n, "relu", m)],
            lambda m, x, b: [m * F.relu(x + b)],
        ),
        "silu": (
            [rows, vector],
            lambda n, m, x, b: [kernels.activate(x, b, n, "silu", m)],
            lambda m, x, b: [m * F.silu(x + b)],
        ),
        "first instance norm": (
            [rows, vector, vector],
            lambda n, m, x, *p: [kernels.instance_norm(x, None, None, as_norm(*p), n, True, m)],
            lambda m, x, *p: [instance_norm(m * F.relu(x), *p)],
        ),
        "instance norm": (
            [rows, vector, rows, vector, vector],
            lambda n, m, x, b, r, *p: [kernels.instance_norm(x, b, r, as_norm(*p), n, False, m)],
            lambda m, x, b, r, *p: [instance_norm(r + m * (x + b), *p)],
        ),
        "layer norm": (
            [rows, vector, ("stream", width), vector, vector],
            lambda n, m, x, b, r, *p: kernels.layer_norm(x, b, r, as_norm(*p), n, x.dtype, m, 0.5),
            lambda m, x, b, r, *p: [r + m * (x + b) / 2, norm(r + m * (x + b) / 2, *p)],
        ),
        "layer norm and silu": (
            [rows, vector, vector],
            lambda n, m, x, *p: kernels.layer_norm(
                x, None, None, as_norm(*p), n, x.dtype, silu=True
            )[1:],
            lambda m, x, *p: [F.silu(norm(x, *p))],
        ),
        "gated convolution": (
            [("rows", 2 * width), ("vector", 2 * width), ("vector", width, 5)],
            lambda n, m, x, b, w: [kernels.gated_convolution(x, b, w, n)],
            lambda m, x, b, w: [F.conv1d(F.glu(x + b).T, w[:, None], padding=2, groups=width).T],
        ),
        "rotary": (
            [("rows", 3 * width), ("vector", 3 * width)],
            lambda n, m, x, b: kernels.rotary(x, b, turns.to(x.device), n),
            lambda m, x, b: rotary(x + b, angles),
        ),
    }


def with_nan_padding(rows):
    return rows.masked_fill(
        (torch.arange(FRAMES) >= torch.tensor(LENGTHS)[:, None])[..., None], math.nan
    )


def random_inputs(kinds, dtype):
    torch.manual_seed(0)
    return [
        torch.randn(shape)
        if kind == "vector"
        else with_nan_padding(torch.randn(4, FRAMES, *shape)).to(dtype if kind == "rows" else None)
        for kind, *shape in kinds
    ]


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 132), (torch.bfloat16, 20), (torch.float16, 16)]
)
@pytest.mark.parametrize("name", layers(4))
def test_outputs_and_gradients_are_those_of_stock_layers(device, name, dtype, width):
    kinds, fused, stock = layers(width)[name]
    inputs, lengths = random_inputs(kinds, dtype), torch.tensor(LENGTHS)
    seeds = torch.tensor([5, 6, 2**33 + 7, 8])
    factors = dropout_factors(seeds, width, 0.3)

    ours = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    outputs = fused(lengths.to(device), Mask(0.3, seeds.to(device)), *ours)
    weights = [with_nan_padding(torch.randn(output.shape)).to(output) for output in outputs]
    results = [*outputs, *torch.autograd.grad(outputs, ours, weights)]

    exact = [tensor.double().requires_grad_() for tensor in inputs]
    wanted = [torch.zeros(output.shape, dtype=torch.float64) for output in outputs]
    for row, length in enumerate(LENGTHS[:3]):
        alone = [tensor[row, :length] if tensor.dim() == 3 else tensor for tensor in exact]
        for whole, part in zip(wanted, stock(factors[row, :length], *alone), strict=True):
            whole[row, :length] = part
    weights = [weight.cpu().double().nan_to_num(0) for weight in weights]
    expected = [*wanted, *torch.autograd.grad(wanted, exact, weights)]

    assert outputs[-1].dtype == dtype
    for result, value in zip(results, expected, strict=True):
        assert (result.cpu() - value).abs().max() <= TOLERANCES[dtype] * value.abs().max()


@pytest.mark.parametrize("name", layers(4))
def test_nan_in_an_utterance_is_never_hidden_and_stays_there(device, name):
    kinds, fused, _ = layers(8)[name]
    inputs = [tensor.to(device) for tensor in random_inputs(kinds, torch.float32)]
    inputs[0][2, 3, 1] = math.nan
    output = fused(torch.tensor(LENGTHS, device=device), NO_MASK, *inputs)[0]
    assert output.isnan().flatten(1).any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("device", BACKENDS[1:], indirect=True)  # A CPU has no such kernel.
@pytest.mark.parametrize(
    ("shape", "strides", "padding", "dtype"),
    [
        ((2, 9, 8, 20), (2, 2), 1, torch.float32),
        ((3, 10, 7, 1), (3, 2), 1, torch.float32),
        ((2, 6, 5, 20), (1, 2), 0, torch.bfloat16),
        ((1, 4, 1, 1), (2, 1), 0, torch.float16),
    ],
)
def test_the_depthwise_convolution_is_pytorchs(device, monkeypatch, shape, strides, padding, dtype):
    pytest.importorskip("triton")
    monkeypatch.setattr("asr.models.kernels.cuda.depthwise._SHARES", 2)
    monkeypatch.setattr("asr.models.kernels.cuda.depthwise._TILE_SIZE", 256)
    torch.manual_seed(0)
    inputs = torch.randn(shape).to(dtype), torch.randn(20, 3, 3), torch.randn(20)
    ours = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    output = kernels.depthwise(*ours, strides, padding)
    weights = torch.randn(output.shape).to(output)
    results = [output, *torch.autograd.grad(output, ours, weights)]

    hidden, weight, bias = exact = [tensor.double().requires_grad_() for tensor in inputs]
    settings = strides, (padding, 1), 1, shape[3]
    wanted = F.conv2d(hidden.movedim(3, 1), weight[:, None], bias, *settings).movedim(1, 3)
    expected = [wanted, *torch.autograd.grad(wanted, exact, weights.cpu().double())]
    assert output.dtype == dtype
    for result, value in zip(results, expected, strict=True):
        assert (result.cpu() - value).abs().max() <= TOLERANCES[dtype] * value.abs().max()


@pytest.mark.parametrize("taps", [1, 3, 15])
def test_the_convolution_is_seamless_over_many_tiles_of_frames(device, taps):
    torch.manual_seed(taps)
    lengths = torch.tensor([259, 129])
    inputs = torch.randn(2, 261, 6), torch.randn(6), torch.randn(3, taps)
    weights = torch.randn(2, 261, 3)

    def results(convolve, device):
        leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
        output = convolve(*leaves, lengths.to(device))
        return [r.cpu() for r in (output, *torch.autograd.grad(output, leaves, weights.to(device)))]

    def stock(hidden, bias, weight, lengths):
        is_audio = (torch.arange(261) < lengths[:, None])[..., None]
        gated = (F.glu(hidden + bias) * is_audio).mT
        return F.conv1d(gated, weight[:, None], padding="same", groups=3).mT * is_audio

    ours = results(kernels.gated_convolution, device)
    torch.testing.assert_close(ours, results(stock, "cpu"), rtol=1e-4, atol=1e-4)


def test_the_instance_norm_keeps_its_digits_far_from_zero(device):
    hidden = 1000 + torch.randn(1, 300, 3, generator=torch.Generator().manual_seed(0))
    norm = as_norm(torch.ones(3, device=device), torch.zeros(3, device=device))
    lengths = torch.tensor([300], device=device)
    ours = kernels.instance_norm(hidden.to(device), None, None, norm, lengths, False)
    torch.testing.assert_close(
        ours[0].cpu(), instance_norm(hidden[0].double(), 1, 0).float(), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_and_independent_even_for_neighbouring_keys(rate):
    ones, lengths = torch.ones(8, 500, 100), torch.full((8,), 500)
    dropout = with_dropout_keys(Dropout(rate), torch.arange(8) * 100)
    masks = dropout.draw(1, ones) + dropout.draw(1, ones)
    first, second = (kernels.activate(ones, None, lengths, "none", mask) for mask in masks)
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.003)
    assert first.mean().item() == pytest.approx(1, abs=0.006)
    neighbours = torch.stack([first, second, *(first.roll(1, axis) for axis in range(3))])
    assert torch.corrcoef(neighbours.flatten(1))[0, 1:].abs().max() < 0.01


def test_without_keys_masks_follow_pytorchs_seed():
    def seeds(seed):
        torch.manual_seed(seed)
        return Dropout(0.1).draw(1, torch.ones(3, 1, 1))[0].seeds.tolist()

    assert seeds(0) == seeds(0) != seeds(1)


def test_bfloat16_is_rounded_as_pytorch_rounds_it():
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 3.4e38, math.inf, 1e-30]
    bias = torch.cat([torch.tensor(ties), torch.randn(500, generator=torch.Generator())])
    zeros = torch.zeros(1, 1, len(bias), dtype=torch.bfloat16)
    assert kernels.activate(zeros, bias, torch.tensor([1]), "none")[0, 0].equal(bias.bfloat16())


@pytest.mark.parametrize("name", layers(4))
def test_the_operators_agree_with_their_schemas_and_fake_implementations(name, monkeypatch):
    calls, call = [], kernels._call
    monkeypatch.setattr(kernels, "_call", lambda *values: calls.append(values) or call(*values))
    kinds, fused, _ = layers(8)[name]
    inputs = [
        tensor.nan_to_num().requires_grad_() for tensor in random_inputs(kinds, torch.bfloat16)
    ]
    fused(torch.tensor(LENGTHS), Mask(0.3, torch.arange(4)), *inputs)
    ((operator, plain, *arguments),) = calls
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    results = torch.library.opcheck(operator.registered, tuple(arguments), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
    self_check.check(operator, plain, arguments)


def test_weights_that_are_cast_together_get_their_own_gradients():
    weights = [torch.randn(2, 3, requires_grad=True), torch.randn(4)]
    learning, frozen = cast_together(weights, torch.bfloat16)
    assert learning.equal(weights[0].bfloat16()) and not frozen.requires_grad
    (3 * learning).sum().backward()
    assert weights[0].grad.equal(torch.full((2, 3), 3.0))
