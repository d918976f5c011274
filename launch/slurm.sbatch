#!/bin/bash
# A template: it has not been run on a real cluster. Submit it with `sbatch launch/slurm.sbatch`.
# The working directory must be shared by the nodes.
#SBATCH --job-name=distdispatch
#SBATCH --nodes=2
# One task drives all of a node's GPUs. With --gpus-per-task, Slurm can hide the tasks' GPUs from
# each other, and NCCL then fails with "invalid device ordinal".
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --time=01:00:00
# SIGTERM before the time limit makes every worker save the same step. Submit again to resume.
#SBATCH --signal=TERM@60
#SBATCH --requeue

# A worker that is killed starts again inside this job. If nodes reach each other from addresses
# that their names do not have, add that network, as in --allow_from=10.1.0.0/16.
srun distdispatch run digits --slurm --run_dir=runs/cluster
