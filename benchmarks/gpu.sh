#!/usr/bin/env bash
# The CUDA tests, then the speed benchmark, eager and compiled. Nothing is downloaded.
# Flags go to the benchmark. PYTHON names an interpreter that has the project's `dev` extra.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
export HF_HUB_OFFLINE=1

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU.")'
status=0
"$python" -m pytest -m cuda tests/training || status=1
"$python" -m benchmarks.speed --device cuda "$@" || status=1
"$python" -m benchmarks.speed --device cuda --compile "$@" || status=1
exit $status
