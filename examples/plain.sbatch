#!/bin/bash
# Train on every node of the allocation. From the repository's root:
#
#     sbatch --gpus-per-node=8 examples/plain.sbatch [arguments of train.py]
#
#SBATCH --job-name=ftrun-plain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=1:00:00

srun ftrun --checkpoint-dir=checkpoints examples/train.py --checkpoint-dir=checkpoints "$@"
