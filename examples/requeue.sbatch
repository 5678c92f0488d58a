#!/bin/bash
# Go back into the queue at the time limit, on preemption or when the machines fail, and resume from the last
# checkpoint. From the repository's root:
#
#     sbatch --gpus-per-node=8 examples/requeue.sbatch [arguments of train.py]
#
#SBATCH --job-name=ftrun-requeue
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@120
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

# When a rank runs out of memory, ftrun restarts it. Slurm must not end the step for that.
export SLURM_OOM_KILL_STEP=0
# join_timeout is how long the nodes wait for a lost one before the job goes back into the queue.
srun --no-kill --kill-on-bad-exit=0 --wait=0 ftrun --requeue --shutdown-timeout=90 --rdzv-conf=join_timeout=90 \
    --checkpoint-dir=checkpoints examples/train.py --checkpoint-dir=checkpoints "$@"
ftctl verdict # srun's own exit code is wrong after a lost node, or an out-of-memory kill that the job survived
