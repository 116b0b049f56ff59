# Sourced by the other scripts: go to the project's root and install it into .venv.
# The first argument names the extras, such as "dev".
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
stamp=".venv/installed-${1:-base}"
if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing into .venv; PyTorch takes a few minutes the first time." >&2
    .venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}"
    cp pyproject.toml "$stamp"
fi
export PATH="$PWD/.venv/bin:$PATH"
