#!/bin/bash
# Start a job on good nodes only. Ask for a few more nodes than it needs:
#
#     sbatch --nodes 66 gate.sbatch 64 [flags of topodiag gate] -- python train.py
#
# The program is started by srun, on the first 64 nodes that the gate verified. The working directory must be
# on a shared file system. Set the GPUs of a node below, one task for each, and add your partition and account.
# GATE_BUDGET is the gate's time in seconds.
# Where the site's default MPI plugin does not suit your MPI, export SLURM_MPI_TYPE (see srun --mpi=list).
#
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --no-kill

set -euo pipefail

need=${1:-} budget=${GATE_BUDGET:-60} flags=()
shift || true
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    if [[ $1 =~ ^--(bu|ne|go) ]]; then
        echo "$1 is this script's to give: see NEEDED and GATE_BUDGET in it" >&2
        exit 2
    fi
    flags+=("$1")
    shift
done
if [ $# -lt 2 ] || ! [[ $need =~ ^[1-9][0-9]*$ && $budget =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: [GATE_BUDGET=SECONDS] sbatch --nodes N gate.sbatch NEEDED [flags of topodiag gate] -- PROGRAM..." >&2
    exit 2
fi
shift

list=$(mktemp "$PWD/topodiag-good-nodes.XXXXXX")
# The list decides: srun's status is not the gate's if it had to kill a rank. It may wait for a dead node, too.
timeout --kill-after=2 $((budget + 10)) srun --cpu-bind=none --wait=5 \
    topodiag gate --budget "$budget" --need "$need" --good-nodes "$list" "${flags[@]}" || true
mapfile -t -n "$need" good < "$list"
rm -- "$list"
if [ "${#good[@]}" -lt "$need" ]; then
    echo "not starting the job: it needs $need good nodes, and has ${#good[@]}" >&2
    [ "${#good[@]}" -gt 0 ] || echo "if MPI did not start, export SLURM_MPI_TYPE (pmix for Open MPI, pmi2 for MPICH)" >&2
    exit 1
fi

unset SLURM_NTASKS SLURM_NPROCS  # they count the spare nodes too
exec srun --nodes="$need" --nodelist="$(IFS=,; echo "${good[*]}")" --kill-on-bad-exit "$@"
