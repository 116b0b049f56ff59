import json
import math

import numpy as np
import pytest
import torch
from baseline_loop import StockTDS

from asr.models import RNN, TDS, Conformer, TDS2d, layers

GROUPS = [
    {"channels": 2, "num_blocks": 1, "stride": 2},
    {"channels": 3, "num_blocks": 1, "stride": 3},
]
MODELS = {
    "tds": lambda: TDS(8, 5, GROUPS, 5, 0.0),
    "tds2d": lambda: TDS2d(8, 5, 2, [{**each, "stride": [2, 2]} for each in GROUPS], [3, 5], 0.0),
    "conformer": lambda: Conformer(8, 5, 8, 2, 2, 2, 5, 4, 3, 0.0),
    "conformer by 6": lambda: Conformer(8, 5, 8, 1, 1, 2, 3, 6, 3, 0.0),
    "lstm": lambda: RNN(8, 5, "LSTM", 6, 2, bidirectional=True),
    "gru": lambda: RNN(8, 5, "gru", 6, 1, channels=[2], kernel_sizes=[[3, 4]], strides=[[3, 1]]),
}


@pytest.mark.parametrize(("name", "kind"), [("tds", TDS), ("tds2d", TDS2d), ("rnn", RNN)])
def test_emissions_match_gtn_applications(shared, name, kind):
    folder = shared / "reference" / name
    model = kind(16, 28, **json.loads((folder / "config.json").read_text())["model"]).eval()
    model.load_state_dict(torch.load(folder / "model.checkpoint"))
    emissions, _ = model(torch.from_numpy(np.load(shared / "reference/features_16.npy"))[None])
    np.testing.assert_allclose(emissions[0].detach(), np.load(folder / "emissions.npy"), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", MODELS)
def test_an_utterance_gives_the_same_emissions_alone_as_in_a_batch(name, dtype):
    torch.manual_seed(0)
    model, lengths = MODELS[name]().to(dtype), torch.tensor([37, 1, 64, 50])
    features = torch.randn(4, 8, 70, dtype=dtype)
    for row, length in zip(features, lengths):
        row[:, length:] = math.nan
    emissions, frames = model(features, lengths)
    assert frames.equal(model.output_lengths(lengths))
    for row, length, batched, count in zip(features, lengths, emissions, frames):
        alone, _ = model(row[None, :, :length])
        torch.testing.assert_close(batched[:count], alone[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["tds", "tds2d"])
def test_the_fused_layers_have_the_gradients_of_the_plain_ones(name):
    gradients = []
    for dtype in (torch.float32, torch.float64):  # float64 takes the path that a GPU takes.
        torch.manual_seed(0)
        model, features = MODELS[name]().to(dtype), torch.randn(3, 8, 60).to(dtype)
        model(features, torch.tensor([60, 31, 47]))[0].sin().mean().backward()
        gradients.append([each.grad.float() for each in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_the_benchmarks_baseline_is_the_same_network():
    torch.manual_seed(0)
    ours, stock, features = MODELS["tds"](), StockTDS(8, 5, GROUPS, 5, 0.0), torch.randn(2, 8, 60)
    stock.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(features)[0], stock(features), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_unbiased_independent_and_seeded(dropout):
    layer, ones = layers.Dropout(dropout, relu=True), torch.ones(8, 500, 1, 100, requires_grad=True)
    torch.manual_seed(0)
    first, second = layer(ones), layer(ones)
    torch.manual_seed(0)
    assert layer(ones).equal(first)
    assert (first == 0).float().mean().item() == pytest.approx(dropout, abs=0.003)
    assert first.mean().item() == pytest.approx(1, abs=0.006)
    neighbours = torch.stack([first, second, *(first.roll(1, axis) for axis in (0, 1, 3))])
    assert torch.corrcoef(neighbours.detach().flatten(1))[0, 1:].abs().max() < 0.01
    assert torch.autograd.grad(first.sum(), ones)[0].equal(first)


@pytest.mark.parametrize("relu", [False, True])
def test_the_norms_backward_pass_uses_the_mask_of_its_forward_pass(relu):
    torch.manual_seed(0)
    hidden, residual, weights = torch.randn(3, 2, 9, 1, 6)
    inputs, lengths = [hidden.requires_grad_(), residual.requires_grad_()], torch.tensor([9, 5])
    torch.manual_seed(1)
    mask = layers.Dropout(0.3)(torch.ones_like(hidden))
    torch.manual_seed(1)
    fused = layers.DropoutNorm(6, 0.3, relu)(hidden, lengths, residual)
    plain = layers.DropoutNorm(6, 0.0, relu).double()((hidden * mask).double(), lengths, residual)
    torch.testing.assert_close(
        torch.autograd.grad(fused, inputs, weights),
        torch.autograd.grad(plain.float(), inputs, weights),
    )


def test_attention_sees_distances_and_not_positions():
    torch.manual_seed(0)
    model, seen = Conformer(8, 5, 8, 1, 2, subsampling=1, dropout=0.0), []
    attention = model.layers[0].attention
    attention.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(torch.randn(1, 8, 30))
    hidden, is_audio, cos, sin = seen[:4]
    first, later = (
        attention(hidden[:, :10], is_audio[:, :10], cos[n:][:10], sin[n:][:10]) for n in (0, 17)
    )
    torch.testing.assert_close(first, later)
    backwards = attention(hidden[:, :10].flip(1), is_audio[:, :10], cos[:10], sin[:10])
    assert not torch.allclose(backwards.flip(1), first, atol=1e-3)


def test_intermediate_emissions_are_those_of_the_lower_layers_alone():
    torch.manual_seed(0)
    model, features = (
        Conformer(8, 5, 8, 3, dropout=0.0, intermediate_layers=[2]),
        torch.randn(1, 8, 30),
    )
    (share, last), (rest, inner) = model.weighted_emissions(features, torch.tensor([30]))
    assert (share, rest) == (0.7, 0.3) and last.equal(model(features)[0])
    del model.layers[2]
    assert inner.equal(model(features)[0])
