#!/usr/bin/env bash
# Lint, format, types and tests. Arguments go to pytest, for example: ./test/check.sh -m slow
set -euo pipefail
cd "$(dirname "$0")/.."
source test/support/venv.sh

ruff check
ruff format --check
mypy
# Two processes share the cores, so threads that wait must not spin. A later -n 0 gives one process.
OMP_WAIT_POLICY=PASSIVE pytest --quiet -n 2 --dist loadfile "$@"
