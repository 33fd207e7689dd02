# Sourced from the project's root. Makes .venv, unless it already matches pyproject.toml, and puts it first on PATH.
# BEAM3R_OWN_ENV=1 keeps the Python on PATH: for a machine that is offline, or whose GPU driver needs another torch.

make_venv() {
    local stamp=.venv/installed wanted triton=()
    wanted="$PWD $(cat pyproject.toml test/support/venv.sh | cksum)"
    [[ -x .venv/bin/python && "$(cat "$stamp" 2>/dev/null)" == "$wanted" ]] && return

    if [[ ! -x .venv/bin/pip ]]; then
        if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: BEAM3R needs Python 3.11 or newer; name one with PYTHON=/path/to/python" >&2
            exit 1
        fi
        "${PYTHON:-python3}" -m venv .venv
    fi
    echo "Installing into .venv"
    .venv/bin/python -m pip install --quiet torch==2.13.0
    # A CUDA build of torch brings the Triton it needs. A CPU build brings none, and the kernel tests need one.
    .venv/bin/python -m pip show --quiet triton 2>/dev/null || triton=("triton==3.6.0; sys_platform == 'linux'")
    .venv/bin/python -m pip install --quiet --editable '.[dev]' torch==2.13.0 "${triton[@]}"
    echo "$wanted" >"$stamp"
}

if [[ "${BEAM3R_OWN_ENV:-}" != 1 ]]; then
    make_venv
    export PATH="$PWD/.venv/bin:$PATH"
fi
