#!/usr/bin/env bash
# Lint, format, types and tests. Arguments go to pytest, for example: ./test/check.sh -m slow
set -euo pipefail
cd "$(dirname "$0")/.."
source test/support/venv.sh

ruff check
ruff format --check
mypy
pytest --quiet "$@"
