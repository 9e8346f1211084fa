#!/bin/sh
# Train on several nodes of a running Ray cluster, as a job that outlives this terminal. Every node
# needs forkgym and vLLM, and must see this folder at the same path. RAY_ADDRESS names the cluster.
#     examples/scale/ray_job.sh CONFIG.toml --nodes 4 --gpus 8 --out runs/NAME
# The same command resumes the run.
exec ray job submit -- sh -c 'cd "$0" && exec python -m forkgym train "$@"' "$PWD" "$@"
