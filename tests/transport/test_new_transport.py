"""A transport is one module, this one, and one line that registers it."""

import subprocess
from dataclasses import replace

import pytest

from tests.measuring import pair_rounds, verdict, with_patch
from topodiag.journal.reader import open_run
from topodiag.transport.tcp import TcpTransport

REGISTER = f"""
from topodiag.capabilities import Layer, register
register("pigeon", Layer.NIC, "{__name__}:PigeonTransport", chooses_rail=True)"""


class PigeonTransport(TcpTransport):
    """Sockets, under a version that shows in the journal."""

    def prepare(self, profile, deadline):
        return replace(super().prepare(profile, deadline), versions=(("pigeon", "1149"),))


def test_the_help_offers_it():
    shown = subprocess.check_output(with_patch(REGISTER, "bisection", "--help"), text=True)
    assert "{auto,nccl,rdma,mpi,tcp,pigeon}" in shown


def test_a_contract_may_name_it_only_once_it_is_registered(tmp_path):
    (tmp_path / "pod.yaml").write_text("nodes: n[1-2]\nrails: 1\ncontract: {transport: Pigeon}\n")
    shown = (with_patch(patch, "topology", "show", tmp_path / "pod.yaml") for patch in ("", REGISTER))
    assert [subprocess.run(line, capture_output=True).returncode for line in shown] == [2, 0]


def test_a_job_measures_every_rail_with_it(lab):
    fabric = lab(nodes=2, uplink_mbit=400)
    flags = ("--json", "--transport=pigeon", "--topology", fabric.topology, "--out=run", "--size=2M", "-n2")
    result = verdict(fabric.run(with_patch(REGISTER, "bisection", *flags)), 0)
    assert (result["transport"], result["endpoints"]["measured"]) == ("pigeon", 4)
    launch = next(iter(open_run(fabric.folder / "run").records()))
    assert launch.versions["pigeon"] == "1149"
    assert launch.rails_chosen


@pytest.mark.untimed
def test_a_suite_may_name_it_and_leaves_out_what_it_cannot_do(mpirun, tmp_path):
    (tmp_path / "suite.yaml").write_text(
        "transport: Pigeon\ncycles: 1\nsteps:\n  - bisection: {size: 1M, iters: 1}\n  - collectives\n"
    )
    result = verdict(mpirun(2, *with_patch(REGISTER, "burnin", "suite.yaml", "--json", "--out", "run")), 0)
    assert result["transport"] == "pigeon"
    assert len(pair_rounds(tmp_path / "run")[0].src) == 2
    notices = (n for record in open_run(tmp_path / "run").records() for n in getattr(record, "notices", ()))
    assert "left-out" in {notice.kind for notice in notices}
