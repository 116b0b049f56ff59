#!/usr/bin/env bash
# sbatch tools/slurm_example.sbatch CONFIG RUN_FOLDER
# One task a GPU. Two minutes before the time limit, the ranks get SIGUSR1, save and exit, and the
# job goes back into the queue. The run folder must be on a file system that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=14
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task, and would give a rank one core.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    python -m asr.train --config "$1" --checkpoint_path "$2" --resume
status=$?
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
