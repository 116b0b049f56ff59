"""Ranks that torchrun or srun start."""

import contextlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch

from asr.distributed import device, rendezvous
from asr.support import parallel
from tests.helpers import ROOT, wait_until, write_text


@pytest.mark.slow
def test_tasks_with_sruns_environment_train_one_model(project):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1]",
        "MASTER_PORT": str(port),
    }
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(
                project.started(
                    "model.dropout=0",
                    ranks=None,
                    name=f"task{rank}",
                    env=step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
                )
            )
            for rank in "01"
        ]
        assert [task.wait(120) for task in tasks] == [0, 0], tasks[0].output()
    assert "Epoch 2 complete" in tasks[0].output() and "Epoch" not in tasks[1].output()
    project.train("model.dropout=0", run="one")
    project.assert_same_weights("run", "one", 1e-4)


@pytest.fixture
def machines():
    """Two network namespaces joined by one link, as name and address."""
    names = [f"asr{os.getpid()}{side}" for side in "ab"]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except subprocess.CalledProcessError:
            pytest.skip("needs the right to make network namespaces")
        ip(f"link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev link0")
            ip(f"-n {name} link set link0 up")
            ip(f"-n {name} link set lo up")
        yield [(name, f"10.77.0.{number}") for number, name in enumerate(names, 1)]


@pytest.mark.slow
def test_two_torchrun_agents_finish_one_model_after_a_worker_is_killed(project, machines):
    pause = """
            if rank == 1 and self.calls == 12 and not (HERE / "victim").exists():
                (HERE / "victim").write_text(str(os.getpid()))
                time.sleep(999)
    """
    settings = [project.module(pause.strip()), "model.dropout=0", "checkpoint.every_steps=2"]
    victim = project.folder / "victim"
    with contextlib.ExitStack() as stack:
        agents = []
        for number, (name, address) in enumerate(machines):
            torchrun = [
                "ip",
                "netns",
                "exec",
                name,
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                "--nproc-per-node=1",
                "--max-restarts=3",
                "--rdzv-id=test",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint={machines[0][1]}:29400",
                f"--rdzv-conf=is_host={int(number == 0)}",
                f"--local-addr={address}",
            ]
            where = {"prefix": torchrun, "name": name}
            agents.append(
                stack.enter_context(project.started(*settings, "--resume", ranks=None, **where))
            )
        os.kill(
            int(wait_until(lambda: victim.exists() and victim.read_text(encoding="utf-8"))),
            signal.SIGKILL,
        )
        statuses = [agent.wait(180) for agent in agents]
    output = "".join(agent.output() for agent in agents)
    assert statuses == [0, 0] and "Continuing from" in output, output
    project.train(*settings, run="one")
    project.assert_same_weights("run", "one", 1e-4)
    assert [epoch["train"]["utterances"] for epoch in project.epochs()] == [17, 17]


@pytest.mark.slow
def test_ranks_find_their_network_though_the_first_machines_name_is_its_loopback(project, machines):
    """As on Debian, where a machine's own name is 127.0.1.1 to itself alone."""
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "first",
    }
    with contextlib.ExitStack() as stack:
        tasks = []
        for rank, first in enumerate(["127.0.1.1", machines[0][1]]):
            prefix = ["ip", "netns", "exec", machines[rank][0], sys.executable]
            env = step | {"SLURM_PROCID": str(rank), "MASTER_ADDR": first}
            task = project.started(
                "optim.max_steps=1", "--timeout", 20, ranks=None, prefix=prefix, env=env, name=rank
            )
            tasks.append(stack.enter_context(task))
        assert [task.wait(120) for task in tasks] == [0, 0], tasks[0].output()


@pytest.mark.parametrize(
    ("cores_of", "workers"),
    [
        (lambda rank: range(8 * rank, 8 * rank + 8), 7),  # Bound to each task.
        (lambda rank: range(32 * (rank // 4), 32 * (rank // 4) + 32), 7),  # To each socket.
        (lambda rank: range(64), 7),
        (lambda rank: range(16), 1),
        (lambda rank: range(224), 27),
    ],
)
def test_a_rank_counts_the_cores_that_are_its_own(cores_of, workers):
    ranks = [rendezvous.Neighbour(f"node{n // 8}", list(cores_of(n % 8)), None) for n in range(16)]
    cores = rendezvous.share_of_cores(ranks, 11)
    assert device.default_workers(torch.device("cuda"), cores) == workers


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({}, math.inf),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    for name, text in files.items():
        write_text(tmp_path / name, text)
    assert parallel.core_quota(tmp_path) == cores
    monkeypatch.setattr(parallel, "allowed_cores", lambda: range(96))
    monkeypatch.setattr(parallel, "core_quota", lambda: cores)
    assert parallel.available_cores() == int(min(cores, 96))


def test_the_slurm_script_hands_its_cores_to_srun(tmp_path):
    write_text(tmp_path / "srun", '#!/bin/sh\necho "$@"\n').chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "14"}
    command = ["bash", ROOT / "tools/slurm_example.sbatch", "cfg.json", "run"]
    words = subprocess.check_output(command, env=environment, text=True).split()
    assert words[0] == "--cpus-per-task=14" and words[-1] == "--resume"


def test_a_plain_command_in_a_batch_script_trains_alone_and_says_so(project, monkeypatch):
    for name, value in [("NTASKS", "8"), ("PROCID", "0"), ("JOB_NODELIST", "127.0.0.1")]:
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert "srun did not start this command" in project.train("optim.max_steps=1", ranks=None)


def with_start_up_code(project, code):
    """The environment in which every Python process first runs this code."""
    (project.folder / "sitecustomize.py").write_text(code, encoding="utf-8")
    return {"PYTHONPATH": str(project.folder)}


@pytest.mark.slow
def test_the_timeout_covers_the_first_collective_in_which_nccl_connects(project):
    code = """
import time, torch.distributed as dist
all_reduce = dist.all_reduce
dist.all_reduce = lambda *a, **k: time.sleep(999) if dist.get_rank() else all_reduce(*a, **k)
"""
    with project.started("--timeout", 2, ranks=2, env=with_start_up_code(project, code)) as job:
        assert job.wait(120) == 1
    assert "no progress for 2 s" in job.output() and "NCCL_SOCKET_IFNAME" in job.output()


@pytest.mark.slow
def test_the_last_save_outlasts_torchruns_patience(project):
    slow_disk = """
            from asr.runs import checkpoints
            if self.calls == 9:
                publish = checkpoints.publish
                def slowly(*arguments):
                    (HERE / "writing").touch()
                    while not (HERE / "killed").exists():
                        time.sleep(0.02)
                    return publish(*arguments)
                checkpoints.publish = slowly
                (HERE / "worker").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGTERM)
    """
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    with project.started(project.module(slow_disk.strip()), ranks=None, prefix=torchrun) as agent:
        wait_until((project.folder / "writing").exists)
        try:  # As torchrun does when its 30 s are over.
            os.killpg(int((project.folder / "worker").read_text(encoding="utf-8")), signal.SIGKILL)
            agent.wait(60)
        finally:
            (project.folder / "killed").touch()
    assert "and 3 updates are done" in project.train(project.module("pass"), "--restore")
