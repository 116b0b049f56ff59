#!/usr/bin/env bash
# Train on 2 ranks on synthetic digits or on AN4 if given its path; show the results.
set -euo pipefail
if [ $# -gt 0 ]; then
    [ -d "$1" ] || { echo "usage: tools/demo.sh [PATH_TO_AN4]" >&2; exit 2; }
    recipe=(--config configs/an4/tds_ctc.json --override "data.data_path=$(cd "$1" && pwd)")
    run=runs/demo-an4
else
    recipe=(--config configs/digits.json)
    run=runs/demo
fi
source "$(dirname "$0")/setup.sh" report
# Two ranks need two GPUs.
cpu=$(python -c 'import torch; print("--disable_cuda" * (torch.cuda.device_count() == 1))')
python -m asr.train "${recipe[@]}" --world_size 2 $cpu --checkpoint_path "$run" --overwrite
python -m asr.evaluate --checkpoint_path "$run" --split test $cpu
python tools/show_demo.py "$run"
python -m asr.report "$run" --output "$run/report.html" --overwrite
