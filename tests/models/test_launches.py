"""What a GPU would be asked to do, found without one."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from asr.criteria import ASG, CTC, Transducer, asg_loss
from asr.models import TDS, Conformer
from asr.models.registry import model_entry
from asr.runs.run import load_config
from asr.support.native import gpu
from tests.helpers import ROOT

pytest.importorskip("triton")

import bench_launches
from launch_tracing import AsOnAGpu, counting, instead_of_launching, kernel_name, trace_model

SHAPE = (80, 80, 1500)
MODELS = {
    "tds": lambda: TDS(16, 7, [{"channels": 2, "num_blocks": 1}], 3, 0.1),
    "conformer": lambda: Conformer(16, 7, 16, 2, 2, 2, 3, 2, 4, intermediate_layers=[1]),
}
CRITERIA = {
    "ctc": CTC,
    "asg": lambda: ASG(5),
    "transducer": lambda: Transducer(
        [*"abcde", "ab"], dict(zip("abcde", range(5))), "optional", ngram=2
    ),
}


# The limits are shares of what these models took when they were built of stock PyTorch layers.
def test_tds_makes_a_third_of_the_operations_and_moves_a_third_of_the_bytes():
    model = model_entry(load_config("librispeech/tds_ctc")).build(80, 1001)
    forward, backward = trace_model(model, SHAPE, torch.bfloat16).values()
    assert forward.operations <= 1064 / 3 and forward.bytes <= 93.3e9 / 3
    assert backward.operations <= 1227 / 3 and backward.bytes <= 157.9e9 / 3
    assert forward.names["utterance_norm._forward"] == 3 + 2 * 15


def test_the_conformer_makes_three_fifths_of_the_operations_with_a_fused_attention():
    forward, backward = trace_model(Conformer(80, 1001), SHAPE, torch.bfloat16).values()
    assert forward.operations <= 0.6 * 886 and backward.operations <= 0.6 * 1128
    assert forward.names["_scaled_dot_product_efficient_attention"] == 12


def test_the_tracer_counts_what_can_be_counted_by_hand():
    layer = torch.nn.Linear(8, 4, bias=False, device="meta")
    with counting() as count, AsOnAGpu(torch.bfloat16):
        layer(torch.empty(5, 8, device="meta").T.T)
    assert count.names == {"_to_copy": 2, "mm": 1} and count.flops == 2 * 5 * 8 * 4
    assert count.bytes == (4 + 2) * (5 * 8 + 8 * 4) + 2 * (5 * 8 + 8 * 4 + 5 * 4)


def test_a_whole_step_is_traced_by_phase():
    config = load_config("librispeech/conformer_ctc", ["model={}"])
    phases = bench_launches.trace_step(config, 100, 4, 3.0, torch.bfloat16)
    whole = phases.pop("all")
    assert list(phases) == ["features", "model_fwd", "crit_fwd", "metrics", "bwd", "optim"]
    assert sum(count.operations for count in phases.values()) == whole.operations
    assert phases["bwd"].flops == pytest.approx(2 * phases["model_fwd"].flops, rel=0.05)


@pytest.mark.parametrize("recipe", ["tds_ctc", "conformer_ctc"])
def test_an_epoch_of_librispeech_shows_a_rank_few_shapes_for_little_padding(shared, recipe):
    config = load_config(f"librispeech/{recipe}")
    lengths = bench_launches.lengths_of_960_hours(shared / "librispeech/train.json", 1024)
    shapes, padding = bench_launches.shapes_in_an_epoch(config, *lengths, 8)
    assert shapes <= 60 and 1 < padding < 1.1 and config.optim.batch_seconds >= 8 * 600


@pytest.mark.slow
def test_a_replayed_step_exchanges_between_its_graphs_and_launches_nothing_for_each_parameter():
    config = load_config("librispeech/conformer_ctc", ["model.width=256", "model.num_layers=10"])
    launches = bench_launches.replayed_launches(config, 20)
    order = "".join(name[0] for name in launches if name in ("graph", "allreduce_"))
    # The last graphs of the backward pass, and the update's, follow the first exchange.
    assert order.count("a") >= 3 and order.partition("a")[2].count("g") >= 3
    assert len(launches) <= 50


def test_the_large_conformer_emits_every_80_ms_for_little_work_before_its_blocks():
    config = load_config("librispeech/conformer_ctc")
    model = model_entry(config).build(80, config.data.num_pieces + 1)
    assert model.output_lengths(torch.tensor(1000)) == 125 and config.data.num_pieces == 1024
    with counting() as count:
        model.to("meta").subsampling(
            torch.empty(SHAPE, device="meta"), torch.empty(80, dtype=torch.long, device="meta")
        )
    assert count.names["depthwise._forward"] == 3 and not count.names["convolution"]
    assert count.flops < 0.02 * trace_model(model, SHAPE, torch.bfloat16)["forward"].flops


def test_asg_over_a_thousand_classes_launches_nothing_for_each_frame():
    def operations(frames):
        emissions = torch.empty(4, frames, 1000, device="meta", requires_grad=True)
        transitions = torch.empty(1001, 1000, device="meta", requires_grad=True)
        with counting() as count:
            asg_loss(emissions, transitions, [torch.arange(5)] * 4).sum().backward()
        return count.operations

    assert operations(10) == operations(500) < 60


@pytest.mark.parametrize(
    ("model", "criterion"), [("tds", "asg"), ("conformer", "ctc"), ("tds", "transducer")]
)
@pytest.mark.slow
def test_the_compiler_sees_model_and_criterion_as_one_graph(model, criterion):
    model, criterion = MODELS[model]().to("meta"), CRITERIA[criterion]().to("meta")
    targets = criterion.pack_batch([torch.tensor([0, 1, 1]), torch.tensor([2])], for_gpu=True)
    graphs = []

    def step(features, lengths):
        emissions, lengths = model(features, lengths)
        return criterion(emissions, targets, lengths), criterion.decode(emissions, lengths)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=backend, dynamic=False)
    compiled(torch.empty(2, 16, 40, device="meta"), torch.tensor([40, 31]))[0].backward()
    assert len(graphs) == 1 and "ops.asr.collapse" in graphs[0].code
    assert all(
        parameter.grad is not None for parameter in [*model.parameters(), *criterion.parameters()]
    )


@pytest.mark.parametrize("name", MODELS)
def test_real_autocast_on_fake_cuda_tensors_gives_the_kernels_half_precision(name, cuda_autocast):
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad(), cuda_autocast(torch.bfloat16):
        emissions, _ = MODELS[name]()(torch.empty(2, 16, 40), torch.tensor([40, 31], device="cpu"))
    assert (emissions.dtype, emissions.is_cuda) == (torch.bfloat16, True) and not gpu.fallbacks


@pytest.mark.slow
def test_every_triton_kernel_compiles_for_a100_and_h100_without_atomics():
    output = subprocess.check_output(
        [sys.executable, "tools/compile_kernels.py"], cwd=ROOT, text=True
    )
    sources = "".join(
        path.read_text(encoding="utf-8") for path in (ROOT / "asr").glob("*/kernels/cuda/*.py")
    )
    launched = sources.count("@triton.jit(do_not_specialize") + sources.count("\n@kernel\n")
    for target in ("sm_80", "sm_90"):
        names = {line.split()[1] for line in output.splitlines() if line.startswith(target)}
        assert len(names) == launched > 0
    assert all(line.endswith(" 0 atomics") for line in output.splitlines())


def test_inference_compiles_no_backward_kernel_and_training_still_checks_them(
    interpreted, monkeypatch
):
    monkeypatch.setattr(gpu, "_verdicts", {})
    for package in ("models", "criteria"):  # Nothing is computed, so there is nothing to compare.
        monkeypatch.setattr(f"asr.{package}.kernels.self_check.assert_matches", lambda *_: None)
    model, launched = MODELS["conformer"](), []
    for learns in (False, True):
        with (
            instead_of_launching(lambda kernel, *_: launched.append(kernel_name(kernel))),
            torch.set_grad_enabled(learns),
        ):
            CTC()(model(torch.zeros(1, 16, 40))[0], [torch.arange(3)])
        backward = {name for name in launched if name.endswith("_backward")}
        assert len(backward) == (6 if learns else 0) and launched


def variant(kernel, values, options):
    """All that Triton compiles a kernel anew for."""

    def trait(name, value):
        is_free = name in (kernel.kwargs["do_not_specialize"] or ())
        if isinstance(value, torch.Tensor):
            return value.dtype, is_free or value.data_ptr() % 16 == 0
        if "constexpr" in str(kernel.fn.__annotations__[name]) or value is None:
            return value
        return type(value) if is_free or isinstance(value, float) else (value == 1, value % 16 == 0)

    traits = map(trait, kernel.fn.__annotations__, values)
    return kernel_name(kernel), *traits, *options.items()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model", "criterion"), [("tds", "asg"), ("conformer", "ctc"), ("tds", "transducer")]
)
def test_the_self_check_launches_every_variant_that_training_does(
    interpreted, monkeypatch, model, criterion, dtype
):
    checked, trained = set(), set()

    def check_on(_tensor, check):
        with instead_of_launching(lambda *launch: checked.add(variant(*launch))):
            check()

    monkeypatch.setattr(gpu, "_check_on", check_on)
    monkeypatch.setattr(gpu, "_verdicts", {})
    for package in ("models", "criteria"):  # Nothing is computed, so there is nothing to compare.
        monkeypatch.setattr(f"asr.{package}.kernels.self_check.assert_matches", lambda *_: None)
    model, criterion = MODELS[model](), CRITERIA[criterion]()
    with instead_of_launching(lambda *launch: trained.add(variant(*launch))):
        for rows, frames, labels, training in [
            (1, 32, 1, True),
            (3, 50, 32, True),
            (16, 2, 90, False),
        ]:
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                emissions, lengths = model.train(training)(torch.zeros(rows, 16, frames))
            criterion(emissions, [torch.arange(labels) % 5] * rows, lengths).backward()
            criterion.decode(emissions, lengths)
    assert not gpu.fallbacks and len(trained) > 8 and trained <= checked
