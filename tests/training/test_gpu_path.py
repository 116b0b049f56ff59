"""What differs on a GPU, as far as a machine without one can show it."""

import json
import shutil
import subprocess
import sys
import threading
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from asr.criteria import ASG, Transducer
from asr.data.epochs import plan_updates
from asr.distributed import device
from asr.evaluation.meters import Meter
from asr.models import RNN, Conformer
from asr.models.pretrained.model import BLSTM
from asr.models.recurrent import keep_weights_in_place
from asr.support.native import gpu
from asr.training import timers
from tests.helpers import CONFORMER, IN_CHUNKS, ROOT, read_json
from tests.helpers import RNN as RNN_SETTINGS

CUDA = torch.device("cuda", 3)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append((function.overloadpacket.__name__, args))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("asked", [torch.bfloat16, torch.float16])
def test_a_gpus_recurrent_layers_never_turn_bf16_into_fp16(cuda_autocast, monkeypatch, asked):
    seen = []

    def forward(_layer, inputs):
        seen.append((inputs.dtype, torch.is_autocast_enabled("cuda")))
        return inputs, None

    monkeypatch.setattr(torch.nn.LSTM, "forward", forward)
    with FakeTensorMode(), torch.no_grad(), cuda_autocast(asked):
        hidden = torch.empty(2, 5, 4, dtype=asked, device="cuda")
        monkeypatch.setattr(torch.Tensor, "__getitem__", lambda x, i: x.unsqueeze(-1))
        BLSTM(4, 4)(hidden, torch.ones(2, dtype=torch.long, device="cuda"))
        assert torch.is_autocast_enabled("cuda")
    assert seen == [(torch.float32, False) if asked == torch.bfloat16 else (asked, True)] * 2


@pytest.mark.parametrize("cell", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_leave_no_dropout_to_cudnn_and_still_stack_as_pytorchs(cell):
    torch.manual_seed(0)
    model = RNN(8, 5, cell, 6, 3, dropout=1e-9, bidirectional=True)
    features, lengths = torch.randn(3, 8, 40), torch.tensor([22, 40, 31])
    assert model.rnn.dropout == 0
    torch.testing.assert_close(model(features, lengths), model.eval()(features, lengths))
    model.train().dropout.rate, model.convs[1], model.convs[4] = (
        0.5,
        torch.nn.Tanh(),
        torch.nn.Tanh(),
    )
    assert not torch.allclose(model(features, lengths)[0], model.eval()(features, lengths)[0])


def test_shared_recurrent_weights_are_never_moved_into_cudnns_buffer(monkeypatch):
    moved = []
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", lambda layer: moved.append(layer))
    model = BLSTM(4, 4)
    keep_weights_in_place(model)
    moved.clear()
    # FSDP swaps each parameter for its gathered form, which makes the layer look at them again.
    model.forwards._parameters["weight_ih_l0"] = torch.nn.Parameter(torch.zeros(16, 4))
    model(torch.zeros(1, 3, 4), torch.tensor([3]))
    assert moved == []
    plain = torch.nn.LSTM(4, 4)
    plain._parameters["weight_ih_l0"] = torch.nn.Parameter(torch.zeros(16, 4))
    plain(torch.zeros(3, 4))
    assert moved.count(plain) == 2


def test_the_meters_thread_takes_its_ranks_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda d: calls.append((d, threading.current_thread()))
    )
    meter = Meter(SimpleNamespace(device=CUDA), str)
    meter.end_update(1, torch.zeros(()))
    meter.take()
    assert [(where, thread.name) for where, thread in calls] == [(CUDA, "meter_0")]


@pytest.mark.parametrize(("settings", "expected"), [([], True), (["optim.tf32=false"], False)])
def test_tf32_is_on_unless_turned_off_and_is_put_back(project, settings, expected):
    (project.folder / "spy.py").write_text(
        "import torch, asr\n"
        "class Spy(asr.Callback):\n"
        "    def on_start(self, trainer):\n"
        "        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn\n"
        "        print(matmul.allow_tf32, cudnn.allow_tf32, '!')\n",
        encoding="utf-8",
    )
    spy = f"callbacks={json.dumps([f'{project.folder}/spy.py:Spy'])}"
    assert f"{expected} {expected} !" in project.train(spy, "optim.max_steps=1", *settings)
    assert not torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_no_pass_may_take_cudnns_attention_and_the_setting_is_put_back(project, corpus, encoder):
    allowed = []

    def note(module, _):
        if type(module).__name__.endswith("Attention"):
            allowed.append(torch.backends.cuda.cudnn_sdp_enabled())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        cache = ["data.cache_features=true", f"data.cache_dir={project.folder / 'cache'}"]
        project.train(*encoder[1], *cache, "optim.max_steps=1")
        in_training = len(allowed)
        project.call("transcribe", "--checkpoint_path", project.folder / "run", corpus)
    assert 0 < in_training < len(allowed) and not any(allowed)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("width", "warns"), [(144, True), (160, False)])
def test_heads_that_reach_no_fused_attention_are_named(width, warns):
    model = Conformer(8, 5, width, 1)
    assert ("heads of width 36" in "".join(model.speed_warnings(CUDA, torch.bfloat16))) == warns
    assert model.speed_warnings(torch.device("cpu"), torch.bfloat16) == []


@pytest.mark.parametrize(
    "model", ["tds", "rnn", "conformer", "chunks", "pretrained", "asg", "transducer"]
)
def test_rounded_shapes_change_no_loss_transcript_or_gradient(assemble, encoder, model):
    settings = {"tds": [], "rnn": RNN_SETTINGS, "conformer": CONFORMER, "pretrained": encoder[1]}
    settings |= {
        "chunks": IN_CHUNKS,
        "asg": ["criterion_type=asg", 'criterion={"use_garbage":false}'],
    }
    settings["transducer"] = ["criterion_type=transducer", 'criterion={"ngram":2}']
    trainer, _ = assemble(*settings[model], "optim.batch_size=17", "data.augment.speeds=[0.55]")
    updates, results = (
        replace(plan_updates(trainer.data, trainer.config, 0), pack=trainer.system.pack),
        [],
    )
    (plain,), (rounded,) = updates[0], replace(updates, rounded=True)[0]
    assert len(rounded.inputs) == 18 and rounded.inputs.shape[1] >= plain.inputs.shape[1]
    rounded.packed = trainer.system.pack(rounded, rounded=True)
    assert rounded.packed.targets.padded.shape == (18, 31) and rounded.packed.fits.sum() == 17
    for batch in (plain, rounded):
        output = trainer.system(batch)
        losses = output.losses[:17]
        learning = [
            parameter for parameter in trainer.system.parameters() if parameter.requires_grad
        ]
        labels = [row[:count] for row, count in zip(*output.decoded)][:17]
        results.append([losses, labels, torch.autograd.grad(losses.sum(), learning)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("criterion", [ASG, Transducer])
def test_workers_pack_the_targets_and_the_step_only_copies_them(assemble, monkeypatch, criterion):
    trainer, updates = assemble(
        f"criterion_type={criterion.__name__.lower()}", "data.num_workers=1"
    )
    expected = trainer.system(updates[0][0]).losses
    with trainer._feed() as loader:
        (batch,) = next(loader)
    for name in ("pack", "pack_batch", "fits", "min_frames"):
        monkeypatch.setattr(criterion, name, None)
    monkeypatch.setattr(Transducer, "_spelling", None)
    assert trainer.system(batch).losses.equal(expected)
    trainer.step([batch], 1, [])


def test_a_batch_moves_to_the_device_once_from_pinned_memory_before_the_model(
    assemble, monkeypatch
):
    trainer, updates = assemble("criterion_type=transducer", 'criterion={"ngram":2}')
    task, (batch,), pinned = trainer.system.to("meta"), updates[0], set()
    batch.packed = task.pack(batch)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.add(x.data_ptr()) or x)
    batch.pin_memory()
    trainer.optimizer.loss_scale = trainer.optimizer.loss_scale.new_empty((), device="meta")
    with Operations() as operations:
        moved = batch.to(task.device)
        trainer.optimizer.backward(task(moved).losses, moved.packed.fits)
    copies = [(n, args[0]) for n, (name, args) in enumerate(operations.seen) if name == "_to_copy"]
    steps, copied = zip(*((step, x.data_ptr()) for step, x in copies if x.is_cpu))
    assert set(copied) <= pinned and steps == tuple(range(len(batch.tensors())))


@pytest.mark.slow
def test_loader_workers_need_no_dev_shm(project):
    mount = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=128k none /dev/shm && exec "$@"',
        "-",
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*mount, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs the right to make a mount namespace")
    with project.started("data.num_workers=2", prefix=[*mount, sys.executable]) as job:
        assert job.wait(180) == 0, job.output()
    project.train(run="plain")
    project.assert_same_weights("run", "plain")


@pytest.mark.slow
def test_a_kernel_that_fails_its_check_gives_way_and_is_named_in_every_report(
    project, interpreted, monkeypatch
):
    from asr.models.kernels.cuda import activation

    sound = activation.activate_backward
    monkeypatch.setattr(
        activation, "activate_backward", lambda *args: (sound(*args), args[-1].mul_(1.1))
    )
    monkeypatch.setattr(gpu, "_verdicts", {})
    settings = ["data.num_samples=2", "data.num_features=4", "log.timing_table=false"]
    with pytest.warns(UserWarning, match="activate kernel falls back"):
        output = project.train(*settings)
    assert output.count("Slow path: activate runs its PyTorch reference, as its check failed") == 2
    assert [list(epoch["ranks"][0]["fallbacks"]) for epoch in project.epochs()] == [
        ["activate"]
    ] * 2
    project.call("report", project.folder / "run", "--output", project.folder / "report.html")
    assert "Slow path: activate" in (project.folder / "report.html").read_text(encoding="utf-8")
    with monkeypatch.context() as on_cpu:
        on_cpu.setattr(gpu, "takes_triton", lambda _: False)
        project.train(*settings, run="numba")
    project.assert_same_weights("run", "numba", 1e-4)


def test_a_target_beyond_the_kernels_room_is_named_as_a_fallback():
    with warnings.catch_warnings(action="ignore"):
        ASG(3).to("meta")(torch.empty(1, 2, 5, device="meta"), [torch.arange(3000) % 3])
    assert "over 4,095 labels" in gpu.fallbacks["asg"]


@pytest.mark.parametrize(("done_after", "share"), [(1, 100), (3, 0)])
def test_a_gpu_that_keeps_up_with_the_host_counts_as_starved(monkeypatch, done_after, share):
    events = []

    def mark(_device):
        number = len(events)
        events.append(SimpleNamespace(query=lambda: len(events) - 1 - number >= done_after))
        return events[-1]

    monkeypatch.setattr(device, "mark", mark)
    monkeypatch.setattr(device, "milliseconds", lambda *_: 1.0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 0)
    clock = timers.Timers(CUDA)
    with clock.phase("train_total"):
        for name in ["crit_fwd", "model_fwd", "crit_fwd", "bwd"] * 3:
            with clock.phase(name):
                pass
    assert clock.summary()["starved_share"] == share


def test_the_reported_flops_are_those_of_the_products(assemble):
    model = 'model={"cell_type":"GRU","hidden_size":4,"num_layers":1,"channels":[2]}'
    trainer, updates = assemble("model_type=rnn", model, "log.timing_table=true")
    (batch,), classes = updates[0], trainer.system.criterion.num_outputs
    frames = float(batch.lengths.sum()) / 2
    convolution, inputs, state, output = 2 * 8 * 25, 16 * 12, 4 * 12, 4 * classes
    # The features need no gradient, so the convolution has one backward product and the rest two.
    expected = 2 * frames * (2 * convolution + 3 * (inputs + state + output))
    assert trainer.flops(batch, 0) == pytest.approx(expected, rel=0.01)


def test_attention_makes_the_flops_grow_faster_than_the_length(assemble):
    trainer, _ = assemble(*CONFORMER, "log.timing_table=true")
    short, medium, long = (
        trainer.flops(SimpleNamespace(ids=["a"], lengths=torch.tensor([frames]), num_views=1), 0)
        for frames in (1000, 2000, 3000)
    )
    # Two layers of width 16, each with two products, in three passes, on half the frames.
    assert long - 2 * medium + short == pytest.approx(2 * 2 * 2 * 16 * 2 * 3 * 500**2, rel=1e-3)


@pytest.mark.slow
def test_the_gpu_checks_run_and_tell_a_wrong_result(tmp_path):
    import gpu_checks

    command = ["tools/check_gpu.sh", "--device", "cpu", "--only", "conformer under fsdp"]
    output = subprocess.check_output(
        [*command, "--output", tmp_path / "all.json"], cwd=ROOT, text=True
    )
    assert "ok         conformer under fsdp, on gloo: losses from" in output
    assert [check["verdict"] for check in read_json(tmp_path / "all.json")["checks"]] == ["ok"]

    epoch = {
        "event": "epoch",
        "train": {"loss": 2.2},
        "validation": None,
        "ranks": [{"fallbacks": {}}],
    }
    (tmp_path / "metrics.jsonl").write_text(json.dumps(epoch), encoding="utf-8")
    with pytest.raises(gpu_checks.Wrong, match=r"\[2.2\], and the CPU's \[2.0\]"):
        gpu_checks._held_to([2.0], tmp_path, 0.05)


def test_the_gpu_checks_find_the_tests_of_both_kinds_of_kernel_and_of_the_step():
    import check_gpu

    wanted = ["criteria/kernels/test_kernels", "models/kernels/test_kernels", "training/test_step"]
    assert {str(ROOT / f"tests/{name}.py") for name in wanted} < {*check_gpu.files_with_gpu_tests()}


def test_a_missed_speed_is_slow_and_not_wrong_and_is_in_the_table_and_the_json(capsys, tmp_path):
    import check_gpu
    from benchmarking import Figure

    report = check_gpu.Report()
    report._show(Figure("speed", 1.5, "", at_least=2))
    assert (
        report.verdicts == {"SLOW": 1} and "SLOW       speed: 1.5 (>= 2)" in capsys.readouterr().out
    )
    report.finish("a card", tmp_path / "figures.json")
    assert "MISSED (>= 2)" in capsys.readouterr().out
    (figure,) = read_json(tmp_path / "figures.json")["figures"]
    assert (figure["name"], figure["value"], figure["at_least"]) == ("speed", 1.5, 2)
