import copy
import json
import math
import multiprocessing

import numpy as np
import pytest
import torch
from stock_models import StockConformer, StockTDS

from asr.models import RNN, TDS, Conformer, TDS2d
from tests.helpers import with_dropout_keys

GROUPS = [
    {"channels": 2, "num_blocks": 1, "stride": 2},
    {"channels": 3, "num_blocks": 1, "stride": 3},
]
MODELS = {
    "tds": lambda dropout=0.0: TDS(8, 5, GROUPS, 5, dropout),
    "tds2d": lambda dropout=0.0: TDS2d(
        8, 5, 2, [{**group, "stride": [2, 2]} for group in GROUPS], [3, 5], dropout
    ),
    "conformer": lambda dropout=0.0: Conformer(8, 5, 8, 2, 2, 2, 5, 4, 3, dropout),
    "conformer by 6": lambda dropout=0.0: Conformer(8, 5, 8, 1, 1, 2, 3, 6, 3, dropout),
    "depthwise": lambda dropout=0.0: Conformer(
        8, 5, 8, 1, 1, 2, 3, 8, 3, dropout, depthwise_subsampling=True
    ),
    "lstm": lambda dropout=0.0: RNN(8, 5, "LSTM", 6, 2, dropout, bidirectional=True),
    "gru": lambda dropout=0.0: RNN(8, 5, "gru", 6, 1, dropout, False, [2], [[3, 4]], [[3, 1]]),
}


@pytest.mark.parametrize(("name", "kind"), [("tds", TDS), ("tds2d", TDS2d), ("rnn", RNN)])
def test_emissions_match_gtn_applications(shared, name, kind):
    folder = shared / "reference" / name
    model = kind(
        16, 28, **json.loads((folder / "config.json").read_text(encoding="utf-8"))["model"]
    ).eval()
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


@pytest.mark.parametrize("name", ["tds", "tds2d", "conformer"])
def test_each_parameters_gradient_is_the_slope_of_the_loss(name):
    torch.manual_seed(0)
    model, features = MODELS[name](), torch.randn(3, 8, 60)

    def loss(network, inputs):
        return network(inputs, torch.tensor([60, 31, 47]))[0].sin().mean()

    exact = copy.deepcopy(model).double().requires_grad_(False)
    loss(model, features).backward()
    for parameter, moved in zip(model.parameters(), exact.parameters()):
        direction, values = torch.randn_like(moved), []
        for step in (1e-7, -2e-7, 1e-7):
            moved += step * direction
            values.append(loss(exact, features.double()).item())
        slope = (values[0] - values[1]) / 2e-7
        assert (parameter.grad * direction).sum().item() == pytest.approx(slope, 1e-3, 1e-5)


def test_the_benchmarks_baseline_is_the_same_network():
    torch.manual_seed(0)
    ours, stock, features = MODELS["tds"](), StockTDS(8, 5, GROUPS, 5, 0.0), torch.randn(2, 8, 60)
    stock.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(features)[0], stock(features, None)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("conditioned", [False, True])
def test_the_conformer_has_the_emissions_and_gradients_of_stock_layers(conditioned):
    torch.manual_seed(0)
    keys = (8, 5, 16, 2, 2, 2, 5, 4, 3, 0.0, [1])
    ours, stock = (
        kind(*keys, self_conditioning=conditioned) for kind in (Conformer, StockConformer)
    )
    for parameter in ours.parameters():
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    stock.load_state_dict(ours.state_dict())
    features, lengths = torch.randn(2, 8, 60), torch.tensor([60, 60])
    emissions = [
        emissions for _, emissions in ours.outputs_by_term(features, lengths, torch.clone).values()
    ][::-1]
    results = []
    for model, outputs in [(ours, emissions), (stock, stock(features, lengths))]:
        torch.stack(outputs).sin().mean().backward()
        results.append([outputs, {name: p.grad for name, p in model.named_parameters()}])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_keyed_dropout_gives_an_utterance_the_same_mask_in_any_batch(name):
    torch.manual_seed(0)
    model, features, lengths = MODELS[name](0.2), torch.randn(3, 8, 70), torch.tensor([41, 70, 58])
    batched, frames = with_dropout_keys(model, [10, 2000, 30_000])(features, lengths)

    def alone(key):
        return with_dropout_keys(model, [key])(features[2:, :, :58])[0][0]

    torch.testing.assert_close(batched[2, : frames[2]], alone(30_000), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(alone(30_000), alone(40_000), atol=1e-3)


def test_a_cpus_attention_in_bf16_is_near_that_of_stock_layers_in_float32():
    torch.manual_seed(0)
    model, lengths = MODELS["conformer"](), torch.tensor([70, 20])
    for block in model.layers:
        torch.nn.init.normal_(block.attention.output.weight)
    features = torch.randn(2, 8, 70)
    with torch.autocast("cpu", torch.bfloat16):
        half = model(features, lengths)[0]
    stock = StockConformer(8, 5, 8, 2, 2, 2, 5, 4, 3, 0.0, [])
    stock.load_state_dict(model.state_dict())
    for row, length, emissions in zip(features, lengths, half):
        (alone,) = stock(row[None, :, :length], length[None])[-1]
        torch.testing.assert_close(emissions[: len(alone)].float(), alone, rtol=0, atol=0.05)


def test_attention_sees_distances_and_not_positions():
    torch.manual_seed(0)
    model, seen = Conformer(8, 5, 8, 1, 2, subsampling=1, dropout=0.0), []
    attention = model.layers[0].attention
    attention.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(torch.randn(1, 8, 30))
    projected, turns, rest = seen[0][:, :10], seen[3], (torch.tensor([10]), seen[2][..., :10])
    first, later = (attention(projected, *rest, turns[n:][:10]) for n in (0, 17))
    torch.testing.assert_close(first, later)
    backwards = attention(projected.flip(1), *rest, turns[:10])
    assert not torch.allclose(backwards.flip(1), first, atol=1e-3)


def test_intermediate_emissions_are_those_of_the_lower_layers_alone():
    torch.manual_seed(0)
    model, features = (
        Conformer(8, 5, 8, 3, dropout=0.0, intermediate_layers=[2]),
        torch.randn(1, 8, 30),
    )
    terms = model.outputs_by_term(features, torch.tensor([30]), torch.clone)
    (share, last), (rest, inner) = terms["final"], terms["intermediate_2"]
    assert (share, rest) == (0.7, 0.3) and last.equal(model(features)[0])
    del model.layers[2]
    assert inner.equal(model(features)[0])


def test_a_model_still_runs_in_a_process_that_was_forked_after_its_first_use():
    model, features = MODELS["conformer"]().eval(), torch.randn(1, 8, 30)
    expected = model(features)[0]

    def compare():
        torch.testing.assert_close(model(features)[0], expected)

    child = multiprocessing.get_context("fork").Process(target=compare)
    child.start()
    child.join(60)
    assert child.exitcode == 0
