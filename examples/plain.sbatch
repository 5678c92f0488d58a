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

# When a rank runs out of memory, ftrun restarts it. Slurm must not end the step for that.
export SLURM_OOM_KILL_STEP=0
srun ftrun --checkpoint-dir=checkpoints examples/train.py --checkpoint-dir=checkpoints "$@"
ftctl verdict # srun's own exit code is wrong after a lost node, or an out-of-memory kill that the job survived
