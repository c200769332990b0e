"""One suite for all transports, through the real command. NCCL's part needs one GPU."""

import pytest

from tests.measuring import NCCL, command, failures, pair_rounds, verdict

pytestmark = pytest.mark.parametrize("transport", ["tcp", "mpi", NCCL])
BRIEF = ("--size", "1M", "--iters", "2")


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_every_rank_is_measured_in_both_directions_and_its_data_checked(mpirun, transport, ranks):
    result = verdict(mpirun(ranks, *command("bisection", transport, "--agg-iters", "8", *BRIEF)), 0)
    planned = [pair for pair in result["pairs"] if not pair["retest"]]
    assert result["transport"] == transport
    assert len(planned) == ranks + ranks % 2
    assert len({pair["src"] for pair in planned}) == len({pair["dst"] for pair in planned}) == ranks
    assert all(pair["gbytes_per_s"] > 0 for pair in planned)


@pytest.mark.parametrize("launch", [(), ("-G", "2")], ids=["plain", "graph"])
def test_one_wrong_byte_fails_the_run_and_names_its_receiver(mpirun, transport, launch):
    flags = ("--pairing", "halves", "--plant-wrong-byte", "1", *BRIEF, *launch)
    result = verdict(mpirun(4, *command("bisection", transport, *flags)), 1)
    receiver = sorted({pair["src"] for pair in result["pairs"]})[3]
    assert failures(result) == [("corruption", receiver)]
    assert "1 of 2097152 bytes wrong: byte 1048576" in str(result["findings"])


def test_a_sweep_keeps_every_size_and_judges_the_last(mpirun, transport, tmp_path):
    flags = ("-b", "3", "-e", "4M", "-f", "100", "-m", "3", "-w", "1", "--out", "run")
    verdict(mpirun(2, *command("bisection", transport, *flags)), 0)
    (record,) = pair_rounds(tmp_path / "run")
    assert [size for size, _ in record.curve] == [3, 300, 30_000]
    assert record.size_bytes == 3_000_000
    assert 0 < record.curve[0][1].max() < record.gbytes_per_s.min()


def test_a_message_that_cannot_fit_in_memory_is_refused(mpirun, transport):
    done = mpirun(2, *command("bisection", transport, "--size", "1000G", "--iters", "1"))
    assert done.returncode == 2
    assert done.stderr.count("lower --size") == 1
