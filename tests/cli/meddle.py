"""Run topodiag with one rank misbehaving in its MPI collectives: meddle.py hang|lie|dawdle RANK ARGS..."""

import sys
import time

import mpi4py

mpi4py.rc.initialize = mpi4py.rc.finalize = False

from topodiag.cli.main import main  # noqa: E402
from topodiag.control.launcher import launcher_rank  # noqa: E402
from topodiag.transport.mpi import MpiCollectives  # noqa: E402

start = MpiCollectives._start


def hang(self, source, target):
    """Never join the operation."""
    return self._comm.Irecv(target, 0, 1)


def lie(self, source, target):
    """Contribute a wrong element."""
    source.view("int32")[5] += 1
    return start(self, source, target)


def dawdle(self, source, target):
    """Take a second for each 4 MB."""
    time.sleep(len(source) / 4e6)
    return start(self, source, target)


if __name__ == "__main__":
    if launcher_rank() == int(sys.argv[2]):
        MpiCollectives._start = globals()[sys.argv[1]]
    sys.exit(main(sys.argv[3:]))
