"""Check that GPUs train as a CPU does, then measure their speed. It ends within ten minutes.

Each line is printed as its check ends. WRONG is a wrong result or a crash, and makes the exit
status 1, as does a check that is UNFINISHED. SLOW is a right result below its target speed.
At the end, the figures are printed as a table, and written with all verdicts as JSON.
"""

import argparse
import importlib.util
import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import benchmarking
import torch
from benchmarking import Figure, hardware
from gpu_checks import ROOT, Checks, Skipped, Unfinished, Wrong

from asr.support.parallel import available_cores

_RESULTS_SECONDS, _ALL_SECONDS = 270, 560


class Report:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.lines: list[dict[str, str]] = []
        self.figures: list[Figure] = []

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(line["verdict"] for line in self.lines)

    def say(self, verdict: str, name: str, detail: str) -> None:
        self.lines.append({"verdict": verdict, "name": name, "detail": detail})
        sys.stdout.write(
            f"{time.monotonic() - self.started:4.0f} s  {verdict:10} {name}: {detail}\n"
        )
        sys.stdout.flush()

    def check(self, name: str, function: Callable[[], str]) -> None:
        try:
            self.say("ok", name, function())
        except (Wrong, Skipped, Unfinished) as outcome:
            self.say(type(outcome).__name__.upper(), name, str(outcome))

    def measure(self, checks: Checks, script: str, *flags: str) -> None:
        output = checks.folder / f"{script}.jsonl"
        output.touch()
        words = [str(ROOT / "tools" / script), "--output", str(output)]
        with ThreadPoolExecutor(1) as thread, output.open(encoding="utf-8") as lines:
            running = thread.submit(checks.python, *words, *flags)
            while True:
                is_done = running.done()
                for line in lines.readlines():
                    self._show(Figure(**json.loads(line)))
                if is_done:
                    break
                time.sleep(0.2)
        if error := running.exception():
            self.say("UNMEASURED" if isinstance(error, Unfinished) else "WRONG", script, str(error))

    def _show(self, figure: Figure) -> None:
        target = figure.verdict.partition(" ")[2]
        verdict = "SLOW" if figure.verdict.startswith("MISSED") else "ok"
        self.say(verdict, figure.name, f"{figure.shown} {target} {figure.detail}")
        self.figures.append(figure)

    def finish(self, title: str, output: Path) -> None:
        if self.figures:
            benchmarking.report(title, self.figures)
        seconds = round(time.monotonic() - self.started)
        figures = [asdict(figure) for figure in self.figures]
        results = {"hardware": title, "seconds": seconds, "checks": self.lines, "figures": figures}
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(results, indent=1), encoding="utf-8")
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.items())
        print(f"{counts}, in {seconds} s. All of it is in {output}.")


def files_with_gpu_tests() -> list[str]:
    """The other files import packages that a GPU's machine may lack."""
    return [
        str(path)
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"mark\.gpu|BACKENDS", path.read_text(encoding="utf-8"))
    ]


def run_tests(checks: Checks) -> str:
    if checks.device != "cuda" or not all(map(importlib.util.find_spec, ["pytest", "jiwer"])):
        raise Skipped("they need a GPU, pytest and jiwer")
    flags = ["--tb=line", "--disable-warnings", "--show-capture=no"]  # To end with the causes.
    flags += ["--numprocesses", "5"] if importlib.util.find_spec("xdist") else []
    output = checks.python("-m", "pytest", "-q", "-m", "gpu", *flags, *files_with_gpu_tests())
    return output.splitlines()[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, default=ROOT.parent / "shared/librispeech")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the checks with this in their name"
    )
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries the checks"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "runs/check_gpu.json")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("error: PyTorch sees no GPU here. tools/test.sh checks the rest.", file=sys.stderr)
        return 2
    report = Report()
    print(title := hardware(torch.device(args.device)), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(Path(scratch), args.device, args.speech.resolve())
        checks.deadline = report.started + _RESULTS_SECONDS
        everything = {"the GPU tests": partial(run_tests, checks)} | checks.all()
        chosen = {name: check for name, check in everything.items() if args.only in name}
        with ThreadPoolExecutor(min(max(available_cores() * 3 // 4, 2), 12)) as pool:
            list(pool.map(report.check, chosen, chosen.values()))
        checks.deadline = report.started + _ALL_SECONDS
        if args.device == "cuda" and args.only in "speed":
            report.measure(checks, "bench_gpu.py", "--parts", "graphs", "eager", "stock", "ranks")
            report.measure(checks, "bench_criteria.py", "--rounds", "7")
    if not report.verdicts:
        print(
            f"error: no check has {args.only} in its name: {', '.join(everything)}.",
            file=sys.stderr,
        )
        return 2
    report.finish(title, args.output)
    return int(bool(report.verdicts["WRONG"] or report.verdicts["UNFINISHED"]))


if __name__ == "__main__":
    sys.exit(main())
