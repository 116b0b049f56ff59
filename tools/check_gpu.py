"""Run the GPU tests and benchmarks, each within its part of ten minutes, and print one table."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from benchmarking import Figure, hardware, report


def run_part(name: str, words: list[str], seconds: int) -> Figure:
    started = time.monotonic()
    try:
        status = subprocess.run([sys.executable, *words], timeout=seconds, check=False).returncode
        outcome = "passed" if status == 0 else f"exit status {status}"
    except subprocess.TimeoutExpired:
        outcome = "out of time"
    detail = f"{outcome}, {time.monotonic() - started:.0f} s"
    return Figure(f"{name} (1 = passed)", outcome == "passed", detail, at_least=1)


def main() -> int:
    if not torch.cuda.is_available():
        print("error: PyTorch sees no GPU here. tools/test.sh checks the rest.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "figures.jsonl"
        output.touch()
        flags = ["--device", "cuda", "--output", str(output)]
        figures = [
            run_part("GPU tests", ["-m", "pytest", "-q", "-m", "gpu"], 280),
            run_part(
                "criteria benchmark", ["tools/bench_criteria.py", "--rounds", "7", *flags], 80
            ),
            run_part("training benchmark", ["tools/bench_train.py", *flags], 220),
        ]
        figures += [Figure(**json.loads(line)) for line in output.open()]
    report(hardware(torch.device("cuda")), figures)
    return int(any("MISSED" in figure.verdict for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
