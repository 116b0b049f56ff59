#!/usr/bin/env bash
# Check training on this machine's GPUs, with no network: tools/check_gpu.sh [WHEELS] [FLAGS...]
# It uses $PYTHON, else .venv's, else python3. The wheels in the folder WHEELS go ahead of what that
# has installed, in a temporary folder. The flags go to check_gpu.py.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
python="${PYTHON:-$([ -x "$root/.venv/bin/python" ] && echo "$root/.venv/bin/python" || echo python3)}"
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
if [ $# -gt 0 ] && [[ $1 != -* ]]; then
    names="$(find "$1" -maxdepth 1 -name '*.whl' -printf '%f\n' | cut -d- -f1 | sort -u)" || exit 2
    [ -n "$names" ] || { echo "error: $1 holds no wheels. Name a folder that does." >&2; exit 2; }
    packages="$(mktemp -d)"
    trap 'rm -rf "$packages"' EXIT
    # shellcheck disable=SC2086
    "$python" -m pip install --quiet --no-index --no-deps --find-links "$1" --target "$packages" $names
    export PYTHONPATH="$PYTHONPATH:$packages"
    shift
fi
if ! missing="$("$python" -c 'import asr.training.job' 2>&1)"; then
    echo "error: ${missing##*$'\n'}" >&2
    echo "Put its wheel in a folder, and run tools/check_gpu.sh FOLDER (docs/scaling.md)." >&2
    exit 2
fi
"$python" "$root/tools/check_gpu.py" "$@"
