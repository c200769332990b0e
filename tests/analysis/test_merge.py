"""One finding for each cause, from traffic and from what the hosts report."""

import numpy as np
import pytest

from tests.analysis.runs import (
    BAD,
    FABRIC,
    HALF,
    ONE_PAIRING,
    START,
    burn_in,
    endpoints_of,
    ids,
    launch_of,
    one_step,
    result_of,
    with_notices,
)
from topodiag.analysis.result import LinkStatus
from topodiag.journal.records import (
    CollectiveRound,
    CollectiveRow,
    End,
    Key,
    Notice,
    Notices,
)


def test_a_degraded_port_and_the_slow_endpoint_it_causes_are_one_finding():
    narrow = Notice("warn", "degraded", BAD, "PCIe runs at x8", "reseat the card")
    (finding,) = result_of(with_notices(one_step(HALF), narrow)).findings
    assert (finding.id, finding.severity, finding.action) == (f"endpoint:{BAD}", "fail", "reseat the card")
    assert "PCIe runs at x8" in finding.evidence[0]


@pytest.mark.parametrize(
    ("level", "kind", "status"),
    [
        ("fail", "node", LinkStatus.WEAK),
        ("fail", "stall", LinkStatus.SUSPECT),
        ("warn", "drift", LinkStatus.OK),
    ],
)
def test_a_node_that_fails_is_not_shown_as_ok_though_its_bandwidth_is(level, kind, status):
    launch, *rest = one_step()
    result = result_of([launch, Notices(START, (Notice(level, kind, "gpu003", "It is bad."),)), *rest])
    own = np.isin(np.arange(FABRIC.n_endpoints), endpoints_of(3))
    assert (result.endpoints.status == np.where(own, status, LinkStatus.OK)).all()
    assert (result.links.status <= LinkStatus.OK).all()


def test_a_degraded_port_names_the_end_of_a_slow_path():
    narrow = Notice("warn", "degraded", BAD, "PCIe runs at x8")
    (finding,) = result_of(with_notices(one_step(HALF, step=ONE_PAIRING), narrow)).findings
    assert (finding.target, finding.severity, finding.confirmed) == (BAD, "fail", False)
    assert finding.ratio == pytest.approx(0.5, abs=0.05)


def test_a_warning_does_not_take_the_blame_for_a_transfer_that_never_finished():
    records = one_step("node:gpu003=0", step="bisection")
    records[2:-2] = []  # no retests, as in another tool's logs
    result = result_of(with_notices(records, Notice("warn", "node", "gpu003", "no GPUDirect")))
    assert {(finding.kind, finding.severity) for finding in result.findings} == {
        ("path", "fail"),
        ("node", "warn"),
    }


@pytest.mark.parametrize("kind, target", [("node", "gpu003"), ("cluster", FABRIC.topology.name)])
def test_a_wide_warning_does_not_hide_one_slow_endpoint(kind, target):
    result = result_of(with_notices(one_step(HALF), Notice("warn", kind, target, "no GPUDirect")))
    assert ids(result) == [f"endpoint:{BAD}", f"{kind}:{target}"]


def test_a_slow_group_is_a_symptom_of_the_endpoint_that_another_step_names():
    def row(rail, busbw):
        ends = tuple(range(rail, 32, 2))
        return CollectiveRow(
            "all_reduce", f"rail:mlx5_{rail}", ends, ends, 2**28, 1e4, busbw, busbw, 0, judged=True
        )

    groups = [CollectiveRound(Key(0, 1, 0, n), START, (row(0, 48.0), row(1, 24.0))) for n in range(4)]
    assert ids(result_of([launch_of(), *groups, End(START)])) == ["rail:mlx5_1"]
    assert ids(result_of([*burn_in(lambda _: [HALF])[:-1], *groups, End(START)])) == [f"endpoint:{BAD}"]
