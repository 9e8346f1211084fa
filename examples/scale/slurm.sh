#!/bin/bash
# Train on several nodes under Slurm. Edit the first three settings, and add your partition. Then,
# with forkgym's environment active and from a folder that all nodes share:
#     sbatch examples/scale/slurm.sh CONFIG.toml [more flags for forkgym train]
# The run is in runs/slurm-JOB, unless you give --out. A job that is requeued resumes it.
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --exclusive --mem=0
#SBATCH --requeue --open-mode=append
#SBATCH --signal=B:USR1@900
set -euo pipefail
gpus=${SLURM_GPUS_PER_NODE##*:}

# forkgym reaches the nodes through Ray, which answers only those who have this job's token.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
head=$(python -c 'import ray; print(ray.util.get_node_ip_address())')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_ADDRESS=$head:6379 RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID
on_each=(srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE")
ray_start=(ray start --block --num-gpus="$gpus")

"${on_each[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
    "${ray_start[@]}" --head --node-ip-address="$head" --port=6379 --include-dashboard=false \
    >/dev/null &
until ray health-check 2>/dev/null; do
    kill -0 $! 2>/dev/null || { echo "Ray did not start on $SLURMD_NODENAME." >&2; exit 1; }
    sleep 2
done
if ((others = SLURM_JOB_NUM_NODES - 1)); then
    "${on_each[@]}" --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
        "${ray_start[@]}" --address="$RAY_ADDRESS" >/dev/null &
fi

python -m forkgym train --gpus "$gpus" --nodes "$SLURM_JOB_NUM_NODES" \
    --out "runs/slurm-$SLURM_JOB_ID" "$@" &
training=$!

# Slurm sends USR1 a quarter of an hour before the time limit. Save, and go back into the queue.
save_and_requeue() {
    kill -TERM "$training"
    wait "$training" || scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap save_and_requeue USR1
wait "$training"
