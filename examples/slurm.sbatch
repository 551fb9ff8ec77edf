#!/usr/bin/env bash
#SBATCH --job-name=l2t
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=08:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@600
# Ten minutes before the time is up, SIGTERM makes the run save and exit. Submitting this file again continues it.
# It has never been run under Slurm.
set -euo pipefail

RECIPE=${RECIPE:-qwen3_4b/tooluse_srpo}
RUN=${RUN:-checkpoints/tooluse_srpo}  # on a file system that every node sees

if [ -e "$RUN/recipe.yaml" ]; then
  command=(resume "$RUN")
else
  command=(train "$RECIPE" "output_dir=$RUN")
fi

# torchrun kills its ranks 30 seconds after a SIGTERM unless it is told to wait.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit torchrun \
  --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
  -m l2t "${command[@]}"
