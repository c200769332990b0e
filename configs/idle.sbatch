#!/bin/bash
# Test idle nodes, the longest untested first. Run this from cron, on a host that can submit jobs:
#
#     bash idle.sbatch RUNS_FOLDER [flags of topodiag gate]
#
# It chooses up to IDLE_NODES nodes (default: 16), and submits itself to them at the lowest priority. The job
# ends as soon as another one comes to wait for nodes. RUNS_FOLDER must be on a shared file system.
# Set the GPUs of a node below, one task for each. Export SBATCH_PARTITION and SBATCH_ACCOUNT as you need.
#
#SBATCH --job-name=topodiag-idle
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --time=3
#SBATCH --nice=1000000000
#SBATCH --no-requeue

set -euo pipefail

if [ $# -lt 1 ]; then
    echo "usage: bash idle.sbatch RUNS_FOLDER [flags of topodiag gate]" >&2
    exit 2
fi
mkdir -p -- "$1"
runs=$(realpath -- "$1")
shift

if [ -z "${TOPODIAG_IDLE_CHOSEN:-}" ]; then
    others=$(squeue -h --me -n topodiag-idle -t pending,running -o %i | grep -vx "${SLURM_JOB_ID:-}" || true)
    [ -z "$others" ] || exit 0
    # `sinfo -t idle` would also list nodes that are drained or reserved. With no partition, take the default.
    idle=$(sinfo -hN -o '%N %t %P' | awk -v wanted="${SBATCH_PARTITION:-}" '
        { usual = sub(/\*$/, "", $3) } $2 == "idle" && (wanted ? $3 == wanted : usual) { print $1 }' | paste -sd,)
    # Of two nodes, either could hold the other back.
    [[ $idle == *,*,* ]] || exit 0
    order=$(topodiag history "$runs" --longest-untested "$idle")
    mapfile -t -n "${IDLE_NODES:-16}" nodes <<< "$order"
    # The deadline drops the job if another has taken its nodes in the meantime.
    TOPODIAG_IDLE_CHOSEN=1 exec sbatch --nodes="${#nodes[@]}" --nodelist="$(IFS=,; echo "${nodes[*]}")" \
        --deadline=now+5minutes --export=ALL --output="$runs/.idle.out" "$0" "$runs" "$@"
fi

waiting() {
    squeue -h -t pending -o '%i %r' | awk '$2 ~ /^(Resources|Priority|ReqNodeNotAvail|Nodes)/ { print $1 }' | sort
}

# Jobs that were waiting already had no use for these nodes, or Slurm would have preferred them.
before=$(waiting)
# Where the site's default MPI plugin does not suit your MPI, export SLURM_MPI_TYPE (see srun --mpi=list).
srun --cpu-bind=none --wait=5 topodiag gate --seed "$SLURM_JOB_ID" --out "$runs/$(date -u +%Y%m%d-%H%M%S)-$SLURM_JOB_ID" "$@" &
while sleep 2 && [ -n "$(jobs -r)" ]; do
    if [ -n "$(comm -13 <(echo "$before") <(waiting))" ]; then
        echo "giving way to a job that waits"
        exec scancel "$SLURM_JOB_ID"
    fi
done
wait $!
