#!/bin/bash
# Go back into the queue when the machines fail (exit code 75) or the time limit nears, and resume from the last
# checkpoint. From the repository's root:
#
#     sbatch --gpus-per-node=8 examples/requeue.sbatch [arguments of train.py]
#
#SBATCH --job-name=ftrun-requeue
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180

MAX_REQUEUES=20

# Once a node is lost, srun's own exit code says nothing of the others. The lowest of theirs is the job's verdict.
export CODES="slurm-$SLURM_JOB_ID.codes"
: >"$CODES"

# USR1 comes to this shell three minutes before the limit. TERM then gives the ranks --shutdown-timeout to save.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c 'trap : TERM USR1; "$@"; echo $? >>"$CODES"' task \
    ftrun --shutdown-timeout=90 --rdzv-conf=join_timeout=90 --checkpoint-dir=checkpoints \
    examples/train.py --checkpoint-dir=checkpoints "$@" &
until wait; do :; done # a trap interrupts wait

code=$(sort -n "$CODES" | head -n 1)
code=${code:-75}
rm "$CODES"
if { ((code == 75)) || { $out_of_time && ((code > 128)); }; } && ((${SLURM_RESTART_COUNT:-0} < MAX_REQUEUES)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
