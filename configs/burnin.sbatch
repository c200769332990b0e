#!/bin/bash
# Burn in under Slurm:  sbatch --nodes 64 burnin.sbatch SUITE.yaml RUN_FOLDER [flags of topodiag burnin]
#
# The run goes on by itself when it loses a rank or a node, and requeues ahead of the time limit. It also
# continues when you submit the same line again. RUN_FOLDER must be on a shared file system.
# Set the GPUs of a node below, one task for each, and add your partition and account.
#
#SBATCH --job-name=topodiag-burnin
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --time=3-02:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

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
# It holds MPI to the interface that Slurm itself uses: export TOPODIAG_MPI_INTERFACE to name another.
# Where the site's default MPI plugin does not suit your MPI, export SLURM_MPI_TYPE (see srun --mpi=list).
line=(srun --cpu-bind=none --wait=30 topodiag burnin "$suite" --out "$run" --resume "$@")
# Outside a job, srun makes an allocation of its own, which ends with it.
[ -n "${SLURM_JOB_ID:-}" ] || exec "${line[@]}"
exec topodiag supervise --max-restarts 20 "${line[@]}"
