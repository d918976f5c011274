#!/bin/bash
# A template: it has not been run on a real cluster. Submit it with `sbatch launch/slurm.sbatch`.
# The working directory must be shared by the nodes, and their network must be private.
#SBATCH --job-name=distdispatch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --time=01:00:00
# SIGTERM before the time limit makes every worker save the same step. Submit again to resume.
#SBATCH --signal=TERM@60
#SBATCH --requeue

srun distdispatch run digits --slurm --run_dir=runs/cluster
