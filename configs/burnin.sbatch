#!/bin/bash
# Burn in under Slurm:  sbatch --nodes 64 burnin.sbatch SUITE.yaml RUN_FOLDER [flags of topodiag burnin]
#
# The run continues where it stopped when Slurm requeues the job, and when you submit the same line again,
# such as after the time limit or with --exclude. RUN_FOLDER must be on a shared file system.
# Set the GPUs of a node below, one task for each, and add your partition and account.
#
#SBATCH --job-name=topodiag-burnin
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --time=3-02:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM ten minutes before the limit leaves time to write the result so far.
#SBATCH --signal=TERM@600

set -euo pipefail

if [ $# -lt 2 ]; then
    echo "usage: sbatch --nodes N burnin.sbatch SUITE.yaml RUN_FOLDER [flags of topodiag burnin]" >&2
    exit 2
fi
suite=$1
run=$2
shift 2

# --resume begins a run in an empty folder.
mkdir -p -- "$run"
# topodiag binds its workers to the CPUs near each NIC, so Slurm must not bind them first.
# Where the site's default MPI plugin does not suit your MPI, export SLURM_MPI_TYPE (see srun --mpi=list).
exec srun --cpu-bind=none topodiag burnin "$suite" --out "$run" --resume "$@"
