#!/usr/bin/env bash
# Run ruff, mypy and the tests. --quick leaves out the slow tests; other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
unset PYTHONDONTWRITEBYTECODE  # Many tests start Python, which would compile the package each time.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1  # With huge pages, those processes start sooner.
ruff check .
ruff format --check .
mypy &  # It takes one core, and minutes the first time.
types=$!
python -m pytest --numprocesses 2 --dist worksteal "$@"
wait $types
