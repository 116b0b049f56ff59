#!/usr/bin/env bash
# Run every GPU test and benchmark, and print one table. Uses this Python if it has the project's
# dependencies and pytest, and otherwise installs them into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -c 'import asr.engine.training, pytest' 2>/dev/null || source tools/setup.sh dev
PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" exec python3 tools/check_gpu.py
