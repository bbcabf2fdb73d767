#!/usr/bin/env bash
# Usage: install.sh PYTHON [VLLM_VERSION]
# Adds the released vLLM wheel, with the torch that it pins, to an environment for the CPU tests.
set -euo pipefail
python=${1:?usage: install.sh PYTHON [VLLM_VERSION]}

"$python" -m pip install --quiet 'uv>=0.10'
"$python" -m uv pip install --quiet --python "$python" --exclude-newer 2026-12-25 \
  --excludes "$(dirname "$0")/gpu-only.txt" "vllm==${2:-0.35.0}"
