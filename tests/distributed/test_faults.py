"""Signals and faults, each caused for real."""

import os
import re
import shlex
import shutil
import signal
import sys

import pytest
import torch
from fault_drill import drill, processes_in, ranks_of

from tests.helpers import ROOT, wait_until, write_corpus

pytestmark = pytest.mark.slow

# Each item is noted, and from a rank's third on waits for the test to let it through.
GATED = """
            with (HERE / "seen").open("a") as file:
                file.write(f"{index}\\n")
            while self.calls > 2 and not (HERE / "go").exists():
                (HERE / "waiting").touch()
                time.sleep(0.01)
""".strip()


def wait_for_the_gate(project, job):
    wait_until(lambda: (project.folder / "waiting").exists() or job.poll() is not None)
    assert job.poll() is None, job.output()


def test_a_run_stopped_on_two_ranks_continues_on_three_and_on_one(project):
    settings = [project.module(GATED), "model.dropout=0", "optim.epochs=1"]
    seen = project.folder / "seen"
    with project.started(*settings, ranks=2) as job:
        wait_for_the_gate(project, job)
        job.send_signal(signal.SIGTERM)
        wait_until(lambda: "Stopping" in job.output())
        (project.folder / "go").touch()
        assert job.wait(60) == 128 + signal.SIGTERM
    before = seen.read_text(encoding="utf-8")
    assert 0 < len(before.split()) < 17
    project.train(*settings, run="unbroken")
    for ranks in (3, 1):
        seen.write_text(before, encoding="utf-8")
        shutil.copytree(project.folder / "run", project.folder / f"on{ranks}")
        project.train(*settings, "--restore", run=f"on{ranks}", ranks=ranks)
        assert sorted(map(int, seen.read_text(encoding="utf-8").split())) == list(range(17))
        project.assert_same_weights(f"on{ranks}", "unbroken", 1e-4)


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGINT, 2), (signal.SIGUSR1, 2), (signal.SIGTERM, 1)]
)
def test_a_signal_to_every_process_saves_and_prints_the_command_that_continues(
    project, number, ranks
):
    with project.started(
        project.module(GATED), "data.num_workers=1", "--overwrite", ranks=ranks
    ) as job:
        wait_for_the_gate(project, job)
        os.killpg(job.pid, number)
        (project.folder / "go").touch()
        assert job.wait(60) == 128 + number, job.output()
        wait_until(lambda: not processes_in(job.pid), 15)
    assert "Traceback" not in job.output() and len(project.checkpoints()) == 2
    command = shlex.split(job.output().splitlines()[-1])
    assert command[1:3] == ["-m", "asr.train"]
    project.call("train", *command[3:], "--world_size", 1)
    assert [epoch["train"]["utterances"] for epoch in project.epochs()] == [17, 17]


@pytest.mark.parametrize("blow", ["second Ctrl-C", "launcher", "rank", "frozen rank"])
def test_no_process_outlives_a_blow(project, blow):
    settings = [project.module(GATED), "data.num_workers=1"]
    if blow == "frozen rank":
        settings += ["--timeout", 3]
    with project.started(*settings, ranks=2) as job:
        wait_for_the_gate(project, job)
        if blow == "second Ctrl-C":
            os.killpg(job.pid, signal.SIGINT)
            wait_until(lambda: "Ctrl-C again" in job.output())
            os.killpg(job.pid, signal.SIGINT)
        else:
            victim = job.pid if blow == "launcher" else ranks_of(job.pid)[1]
            os.kill(victim, signal.SIGSTOP if blow == "frozen rank" else signal.SIGKILL)
        assert job.wait(15) == {"second Ctrl-C": 130, "launcher": -signal.SIGKILL}.get(blow, 1)
        wait_until(lambda: not processes_in(job.pid), 5)
    assert ("error: rank 1 " in job.output()) == ("rank" in blow), job.output()


def test_a_rank_that_crashes_is_named_and_its_error_shown_once(project):
    output = project.train(
        project.module("assert rank == 0 or self.calls < 3, 'odd ' + 'item'"), ranks=2, status=1
    )
    assert "rank 1 failed" in output and output.count("Traceback") == output.count("odd item") == 1


def test_a_crash_in_a_loader_worker_ends_a_single_rank(project):
    with project.started(project.module("assert self.calls < 3"), "data.num_workers=2") as job:
        assert job.wait(60) == 1 and "AssertionError" in job.output()
        wait_until(lambda: not processes_in(job.pid), 5)


def test_a_rank_that_hangs_is_named(project):
    hang = project.module("time.sleep(999 * (rank == 1 and self.calls > 2))")
    assert "error: rank 1 made no progress for 2 s" in project.train(
        hang, "--timeout", 2, ranks=3, status=1
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_non_finite_loss_on_one_rank_skips_that_update_on_all(project, strategy):
    settings = [project.module("features = features / (index != 3)"), "model.dropout=0"]
    output = project.train(*settings, f"distributed.strategy={strategy}", ranks=2)
    assert len(re.findall(r"Update \d+ was skipped .* train-3 \(loss nan\), train-", output)) == 2
    project.train(*settings, run="one")
    project.assert_same_weights("run", "one", 1e-4)
    assert [epoch["skipped_updates"] for epoch in project.epochs()] == [1, 1]


def test_many_non_finite_updates_in_a_row_stop_the_run_with_advice(project):
    output = project.train(project.module("features = features / 0"), "optim.epochs=99", status=1)
    assert "in a row" in output and "Lower optim.learning_rate" in output
    assert all(tensor.isfinite().all() for tensor in project.weights().values())


def limited(limit, value):
    """Words that run Python with a resource limit from the moment that training starts."""
    script = f"""
import resource, runpy, sys
from asr.training.loop import Trainer
fit = Trainer.fit
def limited_fit(trainer):
    pages = int(open("/proc/self/statm").read().split()[0])
    resource.setrlimit(resource.{limit}, ({value}, {value}))
    fit(trainer)
Trainer.fit = limited_fit
sys.argv[:3] = ["asr.train"]
runpy.run_module("asr.train", run_name="__main__")
"""
    return sys.executable, "-c", script


def test_running_out_of_memory_names_the_batch_and_the_setting(project):
    long = project.module("features = features.repeat(1, 1, 2000)")
    prefix = limited("RLIMIT_AS", "pages * 4096 + 2**29")
    with project.started(
        long, "model.tds_groups.0.channels=64", "optim.batch_size=17", prefix=prefix
    ) as job:
        assert job.wait(120) == 1
    assert re.search(
        "Out of memory on a batch of 17 utterances.*max_seconds_per_rank", job.output()
    )
    assert "Traceback" not in job.output()


def test_a_full_disk_leaves_the_last_checkpoint_whole(project):
    project.train("optim.epochs=1")
    before = project.weights()
    with project.started("--restore", prefix=limited("RLIMIT_FSIZE", 20_000)) as job:
        assert job.wait(120) == 1
    assert "Free some disk space" in job.output() and "Traceback" not in job.output()
    torch.testing.assert_close(project.weights(), before, rtol=0, atol=0)
    project.train("--restore")
    project.train(run="unbroken")
    project.assert_same_weights("run", "unbroken")
    assert len(project.epochs()) == 2


def test_the_fault_drill(project, capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    corpus = write_corpus(project.folder / "corpus", in_folders=True)
    recipe = ["--config", str(project.config), "--override", f"data.data_path={corpus}"]
    drill(project.folder, recipe, corpus, ["outage", "full disk", "a save"], seed=0)
    assert "After 3 faults" in capfd.readouterr().out


def test_a_killed_loader_worker_is_a_message_and_a_saved_run(project):
    die = "if self.calls > 9 and not (HERE / 'go').exists(): os.kill(os.getpid(), signal.SIGKILL)"
    settings = [project.module(die), "data.num_workers=1"]
    output = project.train(*settings, status=1)
    assert "loader worker ended with status -9" in output and "Traceback" not in output
    assert "and saved" in output
    (project.folder / "go").touch()
    project.train(*settings, "--restore")
    project.train(*settings, run="unbroken")
    project.assert_same_weights("run", "unbroken")
