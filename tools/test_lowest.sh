#!/usr/bin/env bash
# Run the quick tests on the lowest version of each library that pyproject.toml allows.
# They are installed into .venv-lowest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=.venv-lowest
[ -x $venv/bin/python ] || "${PYTHON:-python3}" -m venv $venv
$venv/bin/python - > $venv/lowest.txt <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for needs in [project["dependencies"], *project["optional-dependencies"].values()]:
    print(*(need.replace(">=", "==") for need in needs if ">=" in need), sep="\n")
PYTHON
# pip would search for many minutes before it reported a conflict.
$venv/bin/python -m pip install --quiet uv
$venv/bin/uv pip install --quiet --python $venv --constraint $venv/lowest.txt --editable ".[dev]"
# numba's cache beside the source is that of the usual environment.
NUMBA_CACHE_DIR=$PWD/$venv/numba $venv/bin/python -m pytest --quick --numprocesses 2 --dist worksteal "$@"
