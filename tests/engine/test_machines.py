"""Ranks that torchrun or srun start."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from tests.helpers import wait_until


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
            stack.enter_context(project.started(
                "model.dropout=0", ranks=None, name=f"task{rank}",
                env=step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank,
                           "GLOO_SOCKET_IFNAME": "lo"},
            ))
            for rank in "01"
        ]  # fmt: skip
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
                "ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run",
                "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--rdzv-id=test",
                "--rdzv-backend=c10d", f"--rdzv-endpoint={machines[0][1]}:29400",
                f"--rdzv-conf=is_host={int(number == 0)}", f"--local-addr={address}",
            ]  # fmt: skip
            where = {"prefix": torchrun, "env": {"GLOO_SOCKET_IFNAME": "link0"}, "name": name}
            agents.append(
                stack.enter_context(project.started(*settings, "--resume", ranks=None, **where))
            )
        os.kill(int(wait_until(lambda: victim.exists() and victim.read_text())), signal.SIGKILL)
        statuses = [agent.wait(180) for agent in agents]
    output = "".join(agent.output() for agent in agents)
    assert statuses == [0, 0] and "Continuing from" in output, output
    project.train(*settings, run="one")
    project.assert_same_weights("run", "one", 1e-4)
    assert [epoch["train"]["utterances"] for epoch in project.epochs()] == [17, 17]
