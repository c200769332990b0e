"""Watch each rank's memory over 10,000 rounds of a real burn-in: python -m benchmarks.burnin_memory."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from tests.launching import start_ranks
from tests.measuring import worker_pid

ROUNDS_PER_STEP = 10
MOST_GROWTH_MIB = 2
LOOKS = 25
# The runner as it ships, but for the trial that sizes each round, whose 60 ms would add ten minutes.
RANK = (
    "import sys; from topodiag.runner import sizing; sizing.TRIAL_S = 1e-4;"
    "from topodiag.cli.main import main; sys.exit(main())"
)


def resident_mib(pid: int) -> float:
    """Return a process's resident memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def gpu_mib(pids: list[int]) -> float:
    """Return the GPU memory that these processes hold."""
    import pynvml

    pynvml.nvmlInit()
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    held = [process.usedGpuMemory for process in running if process.pid in pids]
    if len(held) < len(pids):
        raise SystemExit("NVML does not list the workers: it may see another container's process ids")
    return sum(held) / 2**20


def look(job, ranks: int, on_gpu: bool) -> dict[str, float]:
    """Return each process's MiB, and their open files."""
    pids = {f"rank {rank}": job.rank_pid(rank) for rank in range(ranks)}
    workers = {f"worker {rank}": worker_pid(job, rank) for rank in range(ranks) if on_gpu}
    row = {f"{name} MiB": resident_mib(pid) for name, pid in (pids | workers).items()}
    row |= {"GPU MiB": gpu_mib(list(workers.values()))} if on_gpu else {}
    return row | {
        "open files": sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in (pids | workers).values())
    }


def watch(folder: Path, rounds: int, ranks: int, transport: str, mpi: str | None) -> list[dict[str, float]]:
    """Run a burn-in; at each tenth of it, return the rounds and what the processes hold."""
    step = f"bisection: {{pairing: random, rounds: {ROUNDS_PER_STEP}, size: 64K, iters: 1, warmup_iters: 0}}"
    (folder / "suite.yaml").write_text(f"duration: 24h\nsteps:\n- {step}\n")
    sharing = ["--share-gpu"] if transport == "nccl" else []
    line = [sys.executable, "-c", RANK, "burnin", "suite.yaml", "--out", "run", "--transport", transport]
    journal, rows, done = folder / "run" / "journal.jsonl", [], 0
    with start_ranks(ranks, [*line, *sharing], cwd=folder, mpi=mpi) as job:
        job.wait_until(journal.exists, timeout=300)
        with journal.open("rb") as records:
            while len(rows) < 10:
                time.sleep(0.5)
                assert job.poll() is None, job.output()[1]
                done += sum(record.startswith(b'{"record":"pairs"') for record in records)
                if done >= rounds * (len(rows) + 1) / 10:
                    # A round makes and frees a communicator, so take the most that is held during a few.
                    looks = [time.sleep(0.02) or look(job, ranks, transport == "nccl") for _ in range(LOOKS)]
                    rows.append(
                        {"rounds": done} | {name: max(each[name] for each in looks) for name in looks[0]}
                    )
    return rows


def main() -> int:
    """Print the table; return 1 if a rank grew."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--transport", choices=("tcp", "mpi", "nccl"), default="tcp")
    parser.add_argument("--mpi", choices=("mpich", "openmpi"), help="default: the one that mpi4py loads")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = watch(Path(folder), args.rounds, args.ranks, args.transport, args.mpi)
    print(tabulate(rows, "keys", floatfmt=".1f"))
    # Rank 0's window of samples fills and empties, so the second half's peak is held to the first's.
    columns = ([row[name] for row in rows] for name in rows[0] if name.endswith("MiB"))
    growth = max(max(mib[len(rows) // 2 :]) - max(mib[: len(rows) // 2]) for mib in columns)
    print(f"\nThe most that any grew: {growth:.2f} MiB (target: under {MOST_GROWTH_MIB})")
    return int(growth >= MOST_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
