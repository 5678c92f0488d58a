#!/bin/bash
# Train on all nodes but one, which takes over from any that fails. From the repository's root, with etcd on PATH:
#
#     sbatch --gpus-per-node=8 examples/spare-node.sbatch [arguments of train.py]
#
#SBATCH --job-name=ftrun-spare-node
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=1:00:00
#SBATCH --no-kill

# When a rank runs out of memory, ftrun restarts it. Slurm must not end the step for that.
export SLURM_OOM_KILL_STEP=0
srun --no-kill --kill-on-bad-exit=0 --wait=0 ftrun --nnodes=$((SLURM_JOB_NUM_NODES - 1)) --checkpoint-dir=checkpoints \
    examples/train.py --checkpoint-dir=checkpoints "$@"
ftctl verdict # srun's own exit code is wrong after a lost node, or an out-of-memory kill that the job survived
