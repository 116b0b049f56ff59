"""Break a 2-rank run again and again, resume it, and compare it with an unbroken run.

The launcher or a rank gets SIGKILL in start-up, in training or inside a save; the audio is taken
away; or the disk is filled. Dropout, augmentation and momentum are on, and `data.on_error` is
`skip`, under which an outage could pass for bad files. Linux only.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

# The others are the moments of a kill.
FAULTS = ("a save", "training", "outage", "a save", "full disk", "training", "start-up")


def processes_in(session: int) -> dict[int, tuple[int, str]]:
    """The living processes of a session, each with its parent and command line."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, parent, _, member = (
                (folder / "stat").read_text(encoding="utf-8").rpartition(")")[2].split()[:4]
            )
            if int(member) == session and state != "Z":
                found[int(folder.name)] = (
                    int(parent),
                    (folder / "cmdline").read_text(encoding="utf-8"),
                )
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
    def __init__(self, folder: Path, flags: list[str], output: Path) -> None:
        self.folder, self.flags, self.output = folder, flags, output

    def start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "asr.train", "--checkpoint_path", str(self.folder)]
        command += ["--world_size", "2", "--disable_cuda", "--resume", *self.flags]
        with self.output.open("w", encoding="utf-8") as file:
            return subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[subprocess.Popen[bytes]]:
        job = self.start()
        try:
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)

    def expect_failure(self, job: subprocess.Popen[bytes], cause: str) -> None:
        wait_for(
            lambda: job.poll() is not None and not processes_in(job.pid), 120, "the job to end"
        )
        output = self.output.read_text(encoding="utf-8")
        if job.returncode == 0 or cause not in output or "Traceback" in output:
            raise SystemExit(f"FAILED: the run did not stop with '{cause}':\n{output}")

    def wait(self, job: subprocess.Popen[bytes], condition: Callable[[], object]) -> None:
        wait_for(lambda: job.poll() is not None or condition(), 300, "the run to get on")
        if job.poll() is not None:
            raise SystemExit(
                f"FAILED: the run ended by itself:\n{self.output.read_text(encoding='utf-8')}"
            )

    def is_training(self) -> bool:
        return " started. " in self.output.read_text(encoding="utf-8")

    def finish(self) -> None:
        if self.start().wait():
            raise SystemExit(f"FAILED:\n{self.output.read_text(encoding='utf-8')}")

    def records(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").open(encoding="utf-8")]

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
    with run.running() as job:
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


def take_audio_away(run: Run, corpus: Path, life_seconds: float, rng: random.Random) -> str:
    """The lists stay. Every second time, the run is also started while the audio is away."""
    folders = [path for path in corpus.iterdir() if path.is_dir()]
    with run.running() as job:
        run.wait(job, run.is_training)
        time.sleep(rng.uniform(0, life_seconds))
        for folder in folders:
            folder.rename(folder.with_suffix(".away"))
        try:
            run.expect_failure(job, "audio has gone away")
            if restarts := rng.random() < 0.5:
                with run.running() as again:
                    run.expect_failure(again, "does not exist")
        finally:
            for folder in folders:
                folder.with_suffix(".away").rename(folder)
    return "took the audio away" + (", and started without it" if restarts else "")


def fill_disk(run: Run, disk: Path | None, life_seconds: float, rng: random.Random) -> str:
    """Without a disk to fill, a limit on the size of files makes the ranks' writes fail."""
    with run.running() as job:
        run.wait(job, run.is_training)
        time.sleep(rng.uniform(0, life_seconds))
        size = (run.folder / "model.checkpoint").stat().st_size
        if not disk:
            for rank in ranks_of(job.pid):
                resource.prlimit(rank, resource.RLIMIT_FSIZE, (size // 2, size // 2))
            run.expect_failure(job, "Free some disk space")
            return "limited the size of files"
        filler = disk / "filler"
        with filler.open("wb", buffering=0) as file:
            # Pruning a checkpoint frees space, which is taken again.
            def fill() -> object:
                with contextlib.suppress(OSError):
                    while file.write(bytes(size // 8)):
                        pass
                return job.poll()

            wait_for(fill, 120, "the run to notice the full disk")
        filler.unlink()
        run.expect_failure(job, "Free some disk space")
    return "filled the disk"


def drill(
    folder: Path,
    recipe: list[str],
    corpus: Path,
    faults: Sequence[str],
    seed: int,
    disk: Path | None = None,
) -> None:
    """The audio of `corpus` lies in its subfolders. The broken run lies on `disk`, if given."""
    flags = [*recipe, f"optim.epochs={2 * len(faults) + 2}", "data.on_error=skip"]
    flags += ["checkpoint.every_steps=3", "log.every_steps=4"]
    unbroken = Run(folder / "unbroken", flags, folder / "unbroken.txt")
    broken = Run((disk or folder) / "broken", flags, folder / "broken.txt")
    unbroken.finish()
    epochs = [record["timing_ms"] for record in unbroken.records() if record["event"] == "epoch"]
    life_seconds = 2 * min(epoch["train_total"] + epoch["test_total"] for epoch in epochs) / 1e3

    rng = random.Random(seed)
    for number, fault in enumerate(faults, 1):
        if fault == "outage":
            happened = take_audio_away(broken, corpus, life_seconds / 2, rng)
        elif fault == "full disk":
            happened = fill_disk(broken, disk, life_seconds / 2, rng)
        else:
            happened = f"killed {kill_once(broken, fault, life_seconds, rng)}"
        newest = max((p.name for p in broken.folder.glob("checkpoints/epoch-*")), default="none")
        print(f"{number:3}. {happened}; newest checkpoint {newest}", flush=True)
    broken.finish()

    expected, found = unbroken.outcome(), broken.outcome()
    if differing := [key for key in expected | found if expected.get(key) != found.get(key)]:
        raise SystemExit(f"FAILED: these differ from the unbroken run: {differing}")
    print(
        f"After {len(faults)} faults, {len(found) - 1} tensors and the metrics equal the unbroken "
        "run's."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--disk", type=Path, help="an empty file system of about 100 MB, which the drill may fill"
    )
    args = parser.parse_args()
    if args.disk and (not args.disk.is_mount() or any(args.disk.iterdir())):
        parser.error(f"--disk {args.disk} must be an empty file system of its own")
    faults = list(itertools.islice(itertools.cycle(FAULTS), args.faults))
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch) / "digits"
        recipe = ["--config", "digits", "--override", f"data.data_path={corpus}"]
        recipe += [f"data.cache_dir={scratch}/cache", "data.num_samples=60", "optim.batch_size=8"]
        recipe += ["data.augment.speeds=[0.9,1.0,1.1]", "data.cache_features=false"]
        drill(Path(scratch), recipe, corpus, faults, args.seed, args.disk)


if __name__ == "__main__":
    main()
