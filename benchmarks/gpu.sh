#!/usr/bin/env bash
# Tests and times the CUDA path, in stages, with no network. See --help and docs/borrowed-gpu.md.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=python3
[[ -x $root/.venv/bin/python ]] && python=$root/.venv/bin/python
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-$python}" -P -m benchmarks.gpu "$@"
