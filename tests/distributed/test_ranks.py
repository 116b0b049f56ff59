"""The number of ranks, and the strategy, change speed and nothing else."""

import argparse
import contextlib
import inspect
import json
import os
import pickle
import socket

import pytest
import torch

from asr.data import cache
from asr.distributed.cluster import Cluster, first_host
from asr.distributed.group import Group
from asr.runs.run import Run, load_config
from asr.support.errors import InputError
from asr.training.start import TrainingOptions, prepare
from tests.helpers import CONFORMER, read_rows

COUNTS = ("utterances", "words", "word_errors", "characters", "character_errors")


def assert_same_scores(ours, theirs):
    assert ours.pop("normalised", None) == theirs.pop("normalised", None)
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("criterion", ["ctc", "asg"])
def test_more_ranks_train_the_same_weights(project, criterion, ranks):
    """17 utterances in batches of 4 leave a last batch of 1, so some ranks have no share."""
    settings = [f"criterion_type={criterion}", "model.dropout=0", "data.augment.speeds=[0.9,1.1]"]
    project.train(*settings, run="one")
    micro_batches = ["optim.max_seconds_per_rank=1"] if ranks == 2 else []
    project.train(*settings, *micro_batches, ranks=ranks)
    project.assert_same_weights("run", "one", 1e-4)
    assert all(tensor.any() for tensor in project.weights().values())
    for ours, single in zip(project.epochs(), project.epochs("one"), strict=True):
        for split in ("train", "validation"):
            assert_same_scores(ours[split], single[split])


def test_more_ranks_train_the_same_weights_with_dropout_too(project):
    project.train(*CONFORMER, run="one")
    assert "Warning" not in project.train(*CONFORMER, "optim.max_seconds_per_rank=auto", ranks=2)
    project.assert_same_weights("run", "one", 1e-4)
    assert project.epochs()[0]["train"] == pytest.approx(
        project.epochs("one")[0]["train"], rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gradients_may_travel_in_bf16(project, strategy):
    settings = [*CONFORMER, "optim.max_steps=3", f"distributed.strategy={strategy}"]
    project.train(*settings, run="one")
    project.train(*settings, "distributed.gradient_precision=bf16", ranks=2)
    project.assert_same_weights("run", "one", 1e-3)
    with pytest.raises(AssertionError):
        project.assert_same_weights("run", "one", 1e-5)


_SPY = """
import collections, torch, asr

class Spy(asr.Callback):
    def on_start(self, trainer):
        self.calls = collections.Counter()
        note, broadcast = self.calls.update, torch.distributed.broadcast
        block = trainer.system.model.blocks()[0]
        block.register_forward_hook(lambda *_: note([block.norm.weight.dtype]), prepend=True)
        torch.distributed.broadcast = lambda *a, **k: note(["broadcast"]) or broadcast(*a, **k)

    def after_step(self, trainer):
        if trainer.progress.updates == 1 and trainer.rank == 0:
            print(dict(self.calls))
"""


@pytest.mark.parametrize(
    ("strategy", "seen"),
    [("zero", "{torch.float32: 1, 'broadcast': 2}"), ("fsdp", "{torch.bfloat16: 1}")],
)
@pytest.mark.slow
def test_zero_broadcasts_a_bucket_a_rank_and_fsdp_gathers_in_bf16(project, strategy, seen):
    (project.folder / "spy.py").write_text(_SPY, encoding="utf-8")
    spy = f"callbacks={json.dumps([f'{project.folder}/spy.py:Spy'])}"
    settings = [*CONFORMER, "optim.precision=bf16"]
    assert seen in project.train(*settings, spy, f"distributed.strategy={strategy}", ranks=2)
    project.train(*settings, run="one")
    project.assert_same_weights("run", "one", 5e-3)
    assert {tensor.dtype for tensor in project.weights().values()} == {torch.float32}


@pytest.mark.skipif(
    "batched_grad_copy" not in inspect.getdoc(torch.nn.parallel.DistributedDataParallel),
    reason="this PyTorch copies gradients one by one",
)
def test_ddp_copies_a_buckets_gradients_together(project):
    project.train("optim.epochs=1", "--profile", "2:2", ranks=2)
    trace = json.loads(
        (project.folder / "run/profile/rank0.trace.json").read_text(encoding="utf-8")
    )
    names = [event["name"] for event in trace["traceEvents"]]
    assert names.count("aten::_foreach_copy_") == 1


@pytest.mark.slow
def test_an_idle_rank_under_fsdp_skips_a_cached_encoder_as_the_others_do(project, encoder):
    settings = [*encoder[1], "data.cache_features=true", "model.head=blstm", "model.hidden_size=4"]
    project.train(*settings, run="one")
    project.train(*settings, "distributed.strategy=fsdp", "--timeout", 30, ranks=2)
    project.assert_same_weights("run", "one", 1e-4)


def test_ranks_do_not_ask_about_each_audio_file_again(project, monkeypatch):
    run = Run(project.folder / "run", load_config(project.config, ["data.cache_features=true"]))
    with contextlib.ExitStack() as stack:
        prepared, _ = prepare(run, TrainingOptions(), Group(Cluster()), stack)
    follower, opened = Group(Cluster()), []
    follower.rank, message = 1, pickle.dumps((0, prepared, cache.verified))
    monkeypatch.setattr(follower, "broadcast", lambda _: pickle.loads(message))
    asked, stat = [], os.stat
    monkeypatch.setattr(
        os, "stat", lambda path, **named: asked.append(str(path)) or stat(path, **named)
    )
    follower.prepare(None, lambda prepared: opened.append(prepared.open_data()))
    assert len(opened[0].examples("train", training=True)) == 17
    assert asked and not [path for path in asked if path.endswith(".wav")]


@pytest.mark.slow
def test_any_number_of_ranks_gives_one_checkpoint_the_same_an4_counts(project, shared):
    folder, results = project.folder / "run", []
    folder.mkdir()
    for name in ("config.json", "model.checkpoint.best", "criterion.checkpoint.best"):
        (folder / name).write_bytes((shared / "reference/tds" / name).read_bytes())
    for ranks in (1, 2, 3):
        flags = ["--world_size", ranks, "--override", f"data.data_path={shared / 'an4'}"]
        project.call("evaluate", "--checkpoint_path", folder, "--disable_cuda", *flags)
        summary = json.loads((folder / "eval/validation/summary.json").read_text(encoding="utf-8"))
        results.append(
            (
                {key: summary[key] for key in COUNTS},
                read_rows(folder / "eval/validation/hypotheses.jsonl"),
            )
        )
    assert results[0] == results[1] == results[2]
    assert [results[0][0][key] for key in ("utterances", "words", "characters")] == [91, 513, 1668]


@pytest.mark.slow
def test_a_run_passes_from_strategy_to_strategy_and_matches_ddp(project):
    settings = ["criterion_type=asg", "model.dropout=0", "optim.max_grad_norm=0.5"]
    project.train(*settings, "optim.epochs=3", run="plain")
    extras = ["optim.max_seconds_per_rank=1", "distributed.activation_checkpointing=true"]
    for epochs, (strategy, ranks) in enumerate([("zero", 2), ("fsdp", 3), ("zero", 2)], 1):
        leg = [f"optim.epochs={epochs}", f"distributed.strategy={strategy}", "--resume"]
        project.train(*settings, *extras, *leg, ranks=ranks)
    project.assert_same_weights("run", "plain", 1e-4)
    momenta = [
        torch.load(project.checkpoints(run)[-1] / "state.pt")["optimizer"]["momentum"]
        for run in ("run", "plain")
    ]
    torch.testing.assert_close(*momenta, rtol=0, atol=1e-4)
    assert_same_scores(project.epochs()[1]["validation"], project.epochs("plain")[1]["validation"])


def test_a_slow_dataset_on_one_rank_is_named_and_the_phases_add_up(project):
    output = project.train(project.module("time.sleep(0.1 * (rank == 1))"), ranks=2)
    assert "Bottleneck: rank 1 waits for data" in output and "raise data.num_workers" in output
    ranks = project.epochs()[-1]["ranks"]
    assert ranks[0]["phases"]["wait"]["share"] > 50 < ranks[1]["phases"]["ds_fetch"]["share"]
    for rank in ranks:
        assert sum(phase["share"] for phase in rank["phases"].values()) == pytest.approx(100, abs=5)


def test_a_port_that_is_taken_is_a_clear_error(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        assert "cannot be opened" in project.train("--dist_url", url, ranks=2, status=2)


def flags(**changes):
    usual = {"world_size": 2, "disable_cuda": False, "dist_url": None, "dist_backend": None}
    return argparse.Namespace(**usual | changes, timeout=60)


def test_more_ranks_than_gpus_is_an_error_and_no_gpu_is_said(monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Cluster.from_flags(flags(dist_backend="nccl")).backend == "gloo"
    assert "No GPU was found" in capfd.readouterr().err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert Cluster.from_flags(flags(world_size=3, dist_backend="gloo")).size == 3
    assert Cluster.from_flags(flags()).backend == "nccl"
    with pytest.raises(InputError, match="3 ranks need as many GPUs, and this machine has 2"):
        Cluster.from_flags(flags(world_size=3))


def test_a_slurm_batch_script_is_not_mistaken_for_a_task(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert Cluster.from_flags(flags(disable_cuda=True)).rank is None
    assert [first_host(x) for x in ("gpu[03-05,9],cpu1", "a,b", "r[1-2]n[7,9]")] == [
        "gpu03",
        "a",
        "r1n7",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_gpu_ranks_train_the_weights_of_a_cpu(project, strategy):
    ranks = min(torch.cuda.device_count(), 2)
    if ranks == 1 and strategy != "ddp":
        pytest.skip("needs two GPUs")
    settings = ["criterion_type=asg", "optim.tf32=false", f"distributed.strategy={strategy}"]
    project.train(*settings, run="cpu")
    project.call(
        "train", *[f for f in project.flags(*settings, ranks=ranks) if f != "--disable_cuda"]
    )
    project.assert_same_weights("run", "cpu", 1e-3)
