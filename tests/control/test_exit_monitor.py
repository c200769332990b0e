"""The shell that says that its rank died."""

import os
import select
import signal
import socket
import subprocess
import sys

import pytest

from tests.lab.slurm import wait_until
from topodiag.control import exit_monitor

RANK = """
import sys
from topodiag.control import exit_monitor
exit_monitor.watch(sys.argv[1], "node0", first_of_host=False)
print(exit_monitor._shells[0].pid, flush=True)
sys.stdin.read()
"""


def start_rank(folder, pmi_fd, **options):
    (folder / exit_monitor.FOLDER).mkdir()
    return subprocess.Popen(
        [sys.executable, "-c", RANK, folder],
        env=os.environ | {"PMI_RANK": "3", "PMI_SIZE": "4", "PMI_FD": str(pmi_fd)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        **options,
    )


def notes(folder):
    return (folder / exit_monitor.FOLDER / "node0").read_text()


def test_the_launcher_learns_of_a_death_only_after_a_slow_monitor_has_written(tmp_path):
    launcher_end, rank_end = socket.socketpair()
    with launcher_end, start_rank(tmp_path, rank_end.fileno(), pass_fds=[rank_end.fileno()]) as rank:
        rank_end.close()
        shell = int(rank.stdout.readline())
        os.kill(shell, signal.SIGSTOP)
        rank.kill()
        rank.wait()
        closed_early = select.select([launcher_end], [], [], 0)[0]
        os.kill(shell, signal.SIGCONT)
        assert not closed_early
        launcher_end.settimeout(30)
        assert (launcher_end.recv(1), notes(tmp_path)) == (b"", "died 3\n")


@pytest.mark.parametrize("stale", ["", "5", "99", "none"])
def test_a_stale_pmi_fd_does_not_cost_a_rank_its_monitor(tmp_path, stale):
    with start_rank(tmp_path, stale) as rank:
        assert rank.stdout.readline()
        rank.kill()
    wait_until(lambda: notes(tmp_path), 30)
    assert notes(tmp_path) == "died 3\n"
