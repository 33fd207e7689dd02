# Sourced from the project's root. Makes .venv, unless it already matches pyproject.toml, and puts it first on PATH.
# BEAM3R_OWN_ENV=1 keeps the Python on PATH: for a machine that is offline, or whose GPU driver needs another torch.

make_venv() {
    local stamp=.venv/installed wanted version python
    wanted="$PWD $(cat pyproject.toml .python-version test/support/venv.sh | cksum)"
    [[ -x .venv/bin/python && "$(cat "$stamp" 2>/dev/null)" == "$wanted" ]] && return

    version="$(cat .python-version)"
    local new_enough="import sys; sys.exit(sys.version_info < (${version/./, }))"
    if ! [[ -x .venv/bin/pip ]] || ! .venv/bin/python -c "$new_enough"; then
        python="${PYTHON:-$(command -v "python$version" || echo python3)}"
        if ! "$python" -c "$new_enough"; then
            echo "error: BEAM3R needs Python $version or newer; name one with PYTHON=/path/to/python" >&2
            exit 1
        fi
        "$python" -m venv --clear .venv
    fi
    echo "Installing into .venv"
    .venv/bin/python -m pip install --quiet --editable '.[dev]'
    echo "$wanted" >"$stamp"
}

if [[ "${BEAM3R_OWN_ENV:-}" != 1 ]]; then
    make_venv
    export PATH="$PWD/.venv/bin:$PATH"
fi
