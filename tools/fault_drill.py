"""Kill a 2-rank run with SIGKILL again and again, resume it, and compare it with an unbroken run.

The victim is the launcher or a rank. The moment is in start-up, in training, or inside a save.
Dropout, augmentation and momentum are on. Linux only.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def processes_in(session: int) -> dict[int, tuple[int, str]]:
    """The living processes of a session, each with its parent and command line."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, parent, _, member = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
            if int(member) == session and state != "Z":
                found[int(folder.name)] = int(parent), (folder / "cmdline").read_text()
    return found


def ranks_of(launcher: int) -> list[int]:
    members = processes_in(launcher).items()
    return sorted(
        pid for pid, (parent, line) in members if parent == launcher and "spawn_main" in line
    )


def wait_for(condition: Callable[[], object], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"FAILED: waited {seconds} s for {what}.")
        time.sleep(0.001)


class Run:
    def __init__(self, folder: Path, flags: list[str]) -> None:
        self.folder, self.flags, self.output = folder, flags, folder.with_suffix(".txt")

    def start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "asr.train", "--checkpoint_path", str(self.folder)]
        command += ["--world_size", "2", "--disable_cuda", "--resume", *self.flags]
        with self.output.open("w") as file:
            return subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)

    def wait(self, job: subprocess.Popen[bytes], condition: Callable[[], object]) -> None:
        wait_for(lambda: job.poll() is not None or condition(), 300, "the run to get on")
        if job.poll() is not None:
            raise SystemExit(f"FAILED: the run ended by itself:\n{self.output.read_text()}")

    def is_training(self) -> bool:
        return " started. " in self.output.read_text()

    def finish(self) -> None:
        if self.start().wait():
            raise SystemExit(f"FAILED:\n{self.output.read_text()}")

    def records(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").open()]

    def outcome(self) -> dict[str, Any]:
        """All that must not depend on interruptions."""
        result: dict[str, Any] = {
            f"{path.name} {name}": tensor.numpy().tobytes()
            for path in self.folder.glob("*.checkpoint*")
            for name, tensor in torch.load(path).items()
        }
        keys = ("event", "epoch", "updates", "train", "validation")
        result["metrics"] = [{key: record.get(key) for key in keys} for record in self.records()]
        return result


def kill_once(run: Run, moment: str, life_seconds: float, rng: random.Random) -> str:
    job = run.start()
    try:
        if moment == "start-up":
            time.sleep(rng.uniform(0.5, 5))
        else:
            run.wait(job, run.is_training)
            time.sleep(rng.uniform(0, life_seconds))
        victims = dict(zip(["the launcher", "rank 0", "rank 1"], [job.pid, *ranks_of(job.pid)]))
        name = rng.choice(list(victims))
        run.wait(
            job,
            (run.folder / "checkpoints/.partial").exists if moment == "a save" else lambda: True,
        )
        os.kill(victims[name], signal.SIGKILL)
        killed = time.monotonic()
        wait_for(lambda: job.poll() and not processes_in(job.pid), 15, "the job's processes to end")
        return f"{name} in {moment}; all ended in {time.monotonic() - killed:.2f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def drill(folder: Path, recipe: list[str], kills: int, seed: int) -> None:
    flags = [
        *recipe,
        f"optim.epochs={2 * kills + 2}",
        "checkpoint.every_steps=3",
        "log.every_steps=4",
    ]
    unbroken, broken = Run(folder / "unbroken", flags), Run(folder / "broken", flags)
    unbroken.finish()
    epochs = [record["timing_ms"] for record in unbroken.records() if record["event"] == "epoch"]
    epoch_seconds = min(each["train_total"] + each["test_total"] for each in epochs) / 1e3

    rng = random.Random(seed)
    for number in range(kills):
        moment = ["a save", "training", "a save", "training", "start-up"][number % 5]
        happened = kill_once(broken, moment, 2 * epoch_seconds, rng)
        newest = max((p.name for p in broken.folder.glob("checkpoints/epoch-*")), default="none")
        print(f"{number + 1:3}. killed {happened}; newest checkpoint {newest}", flush=True)
    broken.finish()

    expected, found = unbroken.outcome(), broken.outcome()
    if differing := [key for key in expected | found if expected.get(key) != found.get(key)]:
        raise SystemExit(f"FAILED: these differ from the unbroken run: {differing}")
    print(
        f"After {kills} kills, {len(found) - 1} tensors and the metrics equal the unbroken run's."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        recipe = ["--config", "digits", "--override", f"data.data_path={scratch}/digits"]
        recipe += [f"data.cache_dir={scratch}/cache", "data.num_samples=60", "optim.batch_size=8"]
        drill(Path(scratch), [*recipe, "data.augment.speeds=[0.9,1.0,1.1]"], args.kills, args.seed)


if __name__ == "__main__":
    main()
