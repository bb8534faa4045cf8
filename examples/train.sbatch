#!/bin/bash
# Submit from the directory of train.py, with your environment active: sbatch train.sbatch [arguments]
#SBATCH --job-name=train
#SBATCH --output=train-%j.out
#SBATCH --time=01:00:00
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=16

# A task is a rank. On CPUs, start with one for each socket, and give it the socket's cores.
# On GPUs, use one for each GPU, and remove one # from the next line.
##SBATCH --gpus-per-node=2

# Slurm 22.05 and 23.02 do not pass --cpus-per-task on to srun.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 python -u train.py "$@"
