#!/bin/sh
# Serve a small model on a CPU, from the environment that `make test-vllm` installs.
# Usage: examples/serve_vllm_cpu.sh [MODEL [PORT [more flags for vLLM]]]
set -eu
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
port=${2:-8000}
shift $(($# < 2 ? $# : 2))

export VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 VLLM_TARGET_DEVICE=cpu VLLM_CPU_KVCACHE_SPACE=2
export VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
exec "$(dirname "$0")/../.venv-vllm/bin/python" -m vllm.entrypoints.launchers.api_server.entry \
    --model "$model" --host 127.0.0.1 --port "$port" \
    --enable-lora --max-lora-rank 8 --max-loras 2 --logprobs-mode processed_logprobs \
    --max-model-len 1024 --dtype float32 --enforce-eager --block-size 32 "$@"
