"""What a round's record says of the connections that its flows were spread over."""

import pytest

from tests.measuring import command, pair_rounds


@pytest.mark.untimed
@pytest.mark.parametrize(("transport", "expected"), [("tcp", [1, 1]), ("mpi", None)])
def test_a_tcp_flow_is_one_connection_and_what_mpi_does_is_unknown(lab, transport, expected):
    fabric = lab(nodes=2, rails=1, spines=0)
    flags = ("--topology", fabric.topology, "--out", "run", "--size", "256K", "--iters", "1")
    fabric.run(command("bisection", transport, *flags))
    counts = pair_rounds(fabric.folder / "run")[0].queue_pairs
    assert (None if counts is None else counts.tolist()) == expected
