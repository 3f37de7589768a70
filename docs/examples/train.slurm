#!/bin/bash
#SBATCH --job-name=sit-xl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600

# Usage: sbatch train.slurm --config sit-xl-2 --data-path caches/imagenet256 --run-dir results/sit-xl
# Both paths must be on a shared file system. Where the nodes have no network, first run vca-gen download with the
# same configs on one that has, and export HF_HUB_OFFLINE=1.
#
# Slurm signals the tasks ten minutes before the time limit. That is enough to save an XL's 11 GB at 20 MB/s.
# There is one task for each GPU and no torchrun, which would kill its workers 30 seconds after that signal.
[ $# -gt 0 ] || set -- --config sit-xl-2 --data-path caches/imagenet256 --run-dir results/sit-xl

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit vca-gen train "$@"
status=$?

# 143 means that SIGTERM stopped the run. A finished or failed run is not requeued, and neither is a cancelled job.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
