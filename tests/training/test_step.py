import contextlib
import copy
import json
import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from stock_models import StockConformer
from torch.utils._python_dispatch import TorchDispatchMode

from asr.criteria import CTC
from asr.distributed import device
from asr.support.native import gpu
from tests.helpers import CONFORMER, IN_CHUNKS, RNN, save_encoder, save_published


class HostRead(Exception):
    pass


class NoHostReads(TorchDispatchMode):
    """Refuses what would make the host wait for a GPU, in the thread that runs the step."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        masks = name.startswith("index") and isinstance(args[1], list | tuple)
        masks = masks and any(i is not None and i.dtype == torch.bool for i in args[1])
        if masks or name in (
            "_local_scalar_dense",
            "nonzero",
            "masked_select",
            "equal",
            "_unique2",
        ):
            raise HostRead(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("criterion", ["ctc", "asg", "transducer"])
@pytest.mark.slow
def test_the_step_with_the_triton_kernels_reads_nothing_on_the_host(assemble, request, criterion):
    settings = ["optim.precision=fp16", "optim.batch_size=1", "optim.accumulate=2"]
    if criterion == "transducer":
        settings += ['criterion={"ngram":2}', "optim.optimizer=adamw", "optim.ema_decay=0.9"]
    trainer, updates = assemble(f"criterion_type={criterion}", *settings)
    request.getfixturevalue("interpreted")
    with NoHostReads():
        trainer.step(updates[0], 1, [])
    assert trainer.meter.take().counts.utterances == 2 and not gpu.fallbacks

    trainer.strategy.task.criterion.register_forward_hook(
        lambda _m, _i, losses: losses + 0 * losses.sum().item()
    )
    with pytest.raises(HostRead), NoHostReads():
        trainer.step(updates[1], 2, [])


@pytest.mark.parametrize("family", ["TDT", "Granite"])
def test_a_published_model_steps_on_tensors_without_data(assemble, tmp_path, family):
    save_published(tmp_path / "source", family)
    keys = {"name": str(tmp_path / "source"), "head": "published", "frozen": False}
    settings = ["model_type=pretrained", f"model={json.dumps(keys)}"]
    trainer, ((batch,), *_) = assemble(*settings, *["criterion_type=tdt"] * (family == "TDT"))
    task = trainer.strategy.task.to("meta")
    losses = task(batch).losses
    losses.backward(torch.ones_like(losses))
    assert task.is_replayable and not gpu.fallbacks
    assert all(weight.grad is not None for weight in task.parameters() if weight.requires_grad)


@pytest.mark.parametrize("family", [None, "Whisper", "Wav2Vec2Bert"])
def test_muon_with_two_views_reads_nothing_on_the_host(assemble, tmp_path, family):
    model = [*CONFORMER, "model.self_conditioning=true"]
    if family:
        save_encoder(tmp_path / "encoder", family)
        keys = {"name": str(tmp_path / "encoder"), "head": "conformer", "hidden_size": 8}
        model = ["model_type=pretrained", f"model={json.dumps(keys | {'lora_rank': 2})}"]
    settings = ["optim.optimizer=muon", "optim.weight_decay=0.1", "optim.precision=bf16"]
    trainer, updates = assemble(*model, *settings, "data.augment.consistency_weight=0.2")
    with NoHostReads():
        trainer.step(updates[0], 1, [])
    assert not trainer.meter.take().skipped
    assert any(map(torch.any, trainer.optimizer.state_dict()["muon_momentum"].values()))


@pytest.mark.parametrize("criterion", ["ctc", "asg", "transducer", "rnnt", "tdt"])
@pytest.mark.parametrize("model", [[], RNN, CONFORMER, IN_CHUNKS])
def test_the_passes_run_on_tensors_without_data(assemble, criterion, model):
    """This catches `.cpu()`, `.tolist()` and `.numpy()` too, which cost nothing on a CPU."""
    trainer, updates = assemble(f"criterion_type={criterion}", *model)
    task = trainer.strategy.task.to("meta")
    (batch,) = updates[0]
    batch.packed = task.pack(batch)
    losses = task(batch).losses
    losses.backward(torch.ones_like(losses))
    assert all(parameter.grad.is_meta for parameter in task.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("criterion", ["ctc", "asg", "transducer", "rnnt", "tdt"])
def test_the_step_never_synchronises_a_gpu(assemble, criterion, precision):
    trainer, updates = assemble(
        f"criterion_type={criterion}", f"optim.precision={precision}", use_cuda=True
    )
    trainer.step(updates[0], 1, [])
    trainer.meter.take()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        trainer.step([batch.pin_memory() for batch in updates[1]], 2, [])
    assert math.isfinite(trainer.meter.take().counts.summary()["loss"])


@pytest.mark.parametrize("clip", [0.5, 1000])
def test_updates_are_those_of_a_plain_loop(assemble, clip):
    settings = ["criterion_type=asg", "model.dropout=0", "optim.crit_learning_rate=0.3"]
    trainer, updates = assemble(*settings, f"optim.max_grad_norm={clip}", "optim.weight_decay=0.1")
    ours = trainer.strategy.task
    plain = copy.deepcopy(ours)
    groups = [
        {"params": [p for p in plain.model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in plain.model.parameters() if p.dim() == 1]},
        {"params": plain.criterion.parameters(), "lr": 0.3},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.02, momentum=0.5)
    for number, (batch,) in enumerate(updates):
        trainer.step([batch], number, [])
        emissions, lengths = plain.model(
            batch.augment(batch.features(plain.frontend, torch.device("cpu"))), batch.lengths
        )
        optimizer.zero_grad()
        plain.criterion(emissions, batch.targets, lengths).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), clip)
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)


def test_each_term_of_the_loss_is_recorded_with_its_weight(project, assemble):
    settings = [*CONFORMER, "model.dropout=0", "model.subsampling=4"]
    settings += ["optim.batch_size=17", "optim.epochs=1"]
    trainer, ((batch,),) = assemble(*settings)
    stock = StockConformer(16, 5, 16, 2, 2, 4, 3, 4, 4, 0.0, [1])
    stock.load_state_dict(trainer.system.model.state_dict())
    features = batch.augment(batch.features(trainer.system.frontend, torch.device("cpu")))
    losses = [
        [
            F.ctc_loss(x[0].log_softmax(-1), target, [x.shape[1]], [len(target)], 4).item()
            for x in stock(row[None, :, :length], length[None])
        ]
        for row, length, target in zip(features, batch.lengths, batch.targets)
    ]
    inner, final = map(statistics.mean, zip(*losses))
    project.train(*settings, "--overwrite")
    recorded = project.epochs()[0]["train"]
    assert [recorded[key] for key in ("loss_final", "loss_intermediate_1", "loss")] == (
        pytest.approx([0.7 * final, 0.3 * inner, 0.7 * final + 0.3 * inner], rel=1e-4)
    )


def test_micro_batches_and_recomputation_change_no_weight(project):
    project.train("model.dropout=0", "optim.batch_size=17", run="whole")
    project.train(
        "model.dropout=0", "optim.batch_size=17", "optim.max_seconds_per_rank=2", run="cut"
    )
    project.train("model.dropout=0", "optim.batch_size=3", "optim.accumulate=6", run="accumulated")
    project.assert_same_weights("whole", "cut", 1e-5)
    project.assert_same_weights("whole", "accumulated", 1e-5)
    project.train(run="kept")
    project.train("distributed.activation_checkpointing=true", run="recomputed")
    project.assert_same_weights("kept", "recomputed")


def test_an_infinite_loss_with_a_finite_gradient_still_skips_the_update(assemble, monkeypatch):
    trainer, updates = assemble()
    before, loss = copy.deepcopy(trainer.strategy.task.state_dict()), CTC.loss
    monkeypatch.setattr(CTC, "loss", lambda *arguments: loss(*arguments) + math.inf)
    trainer.step(updates[0], 1, [])
    assert list(trainer.meter.take().skipped) == [1]
    torch.testing.assert_close(trainer.strategy.task.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow
def test_half_precision_trains_close_to_single(project, precision):
    """Rounding now and then sends so small a run its own way, hence the median of three seeds."""
    gaps = []
    for seed in range(3):
        settings = ["model.dropout=0", "--seed", seed, "--overwrite"]
        project.train(*settings, run="single")
        project.train(*settings, f"optim.precision={precision}")
        ours, single = (project.epochs(run)[-1]["validation"]["loss"] for run in ("run", "single"))
        gaps.append(abs(ours / single - 1))
    assert 0 < statistics.median(gaps) < 0.05


def test_fp16_lowers_its_loss_scale_until_the_gradients_fit(assemble):
    trainer, updates = assemble("optim.precision=fp16")
    trainer.optimizer.loss_scale.fill_(2**22)
    for number in range(24):
        trainer.step(updates[0], number, [])
    skipped = trainer.meter.take().skipped
    assert 0 in skipped and 23 not in skipped
    assert trainer.optimizer.state_dict()["loss_scaler"][0] == 2 ** (22 - len(skipped))
    assert all(parameter.isfinite().all() for parameter in trainer.strategy.task.parameters())


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_precision_looks_at_the_cpu(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert device.compute_dtype("auto", torch.device("cpu")) == dtype


@pytest.mark.parametrize("use_cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_compiled_model_trains_alike_and_compiles_once_for_all_lengths(assemble, use_cuda):
    settings = ["model.dropout=0", "optim.batch_size=3"]
    losses = []
    for compiled in ("false", "true"):
        trainer, updates = assemble(*settings, f"optim.compile={compiled}", use_cuda=use_cuda)
        trainer.step(updates[0], 0, [])
        with torch.compiler.set_stance("fail_on_recompile"):
            for number, batches in enumerate(updates):
                trainer.step(batches, number + 1, [])
        losses.append(trainer.meter.take().counts.loss_total)
    assert len({batches[0].inputs.shape for batches in updates}) > 3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_a_profile_holds_the_phases_of_just_those_steps(project):
    project.train("--profile", "2:4")
    events = json.loads(
        (project.folder / "run/profile/rank0.trace.json").read_text(encoding="utf-8")
    )["traceEvents"]
    names = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert [names.count(name) for name in ("ds_fetch", "model_fwd", "bwd", "optim")] == [3] * 4


@pytest.mark.parametrize("kind", ["conformer", "pretrained"])
def test_the_larger_models_step_in_bf16_with_recomputation_and_no_host_read(
    assemble, encoder, kind
):
    model = CONFORMER if kind == "conformer" else [*encoder[1], "model.frozen=false"]
    losses = []
    for extra in ([], ["optim.precision=bf16", "distributed.activation_checkpointing=true"]):
        trainer, updates = assemble(*model, *extra)
        with NoHostReads():
            trainer.step(updates[0], 1, [])
        tally = trainer.meter.take()
        assert not tally.skipped
        losses.append(tally.counts.loss_total)
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)
