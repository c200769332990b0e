"""A report claims only what was done."""

from dataclasses import replace

import numpy as np
import pytest

from tests.report.examples import audit_of, collective, pod, quantum_2, result_of, simulated
from topodiag.analysis.result import Bisection
from topodiag.report.formats import render
from topodiag.report.terminal import render_text
from topodiag.report.view import View
from topodiag.topology.assumed import assume_wiring


def over_the_signatures(result):
    text = render(View(result, sections=("signoff",)), "markdown")
    return text[text.index("## Sign-off") : text.index("| role")]


def only_collectives(*rows):
    result = audit_of(pod())
    return replace(result, launch=replace(result.launch, command="collectives"), collectives=rows)


@pytest.mark.parametrize("format", ["html", "markdown"])
def test_cables_are_counted_only_where_they_are_described(healthy, format):
    assert "Tested 32 of 32 cables" in render(View(healthy), format)
    text = render(View(result_of(assume_wiring("pod", pod().endpoints))), format)
    assert ("cables tested" in text, "16 cables" in text) == (False, False)


def test_real_logs_claim_no_cable(faulty17):
    assert "17 cables" not in render_text(faulty17)
    assert "does not describe" in over_the_signatures(faulty17)


def test_a_sign_off_says_if_no_traffic_was_sent():
    audit = audit_of(quantum_2())
    preflight = replace(audit, launch=replace(audit.launch, command="preflight"))
    for result in audit, preflight, simulated(16):
        assert "No traffic was sent" in over_the_signatures(result)


def test_a_sign_off_says_if_no_network_link_was_measured(healthy):
    for result in result_of(pod(), endpoints=range(2)), only_collectives(collective()):
        assert "No network link was measured" in over_the_signatures(result)
    for result in healthy, only_collectives(collective("rail:mlx5_0", endpoints=(0, 2))):
        assert "network link" not in over_the_signatures(result)


def test_the_notes_and_the_gaps_stand_over_the_signatures(healthy):
    result = replace(healthy, notes=("A remark.",), incomplete=("cut off",))
    assert "Incomplete: cut off" in over_the_signatures(result)
    for format in "html", "markdown":
        text = render(View(result, sections=("signoff",)), format)
        assert text.index("A remark.") < text.index("Accepted by")


def test_with_nothing_to_compare_with_no_share_is_given(healthy):
    flows = replace(healthy.flows, expected=healthy.flows.expected * np.nan)
    for expected in None, np.nan:
        result = replace(healthy, flows=flows, bisection=Bisection(3.2, expected, "network"))
        text = render_text(result)
        assert "3.20 GB/s (25.6 Gb/s), no line rate is known; nothing to compare it with" in text
        assert ("not compared" in text, " share " in text) == (True, False)
        assert "nothing to compare it with" in render(View(result), "html")
        assert "nothing to be compared with" in over_the_signatures(result)


def test_coverage_names_the_parts_in_which_no_loss_would_have_shown(healthy):
    def text(**losses):
        return render_text(replace(healthy, coverage=replace(healthy.coverage, smallest_loss=losses)))

    seen = text(endpoint=0.1, node=0.1, uplinks=0.25, spine=0.3)
    assert "endpoint 10%, node 10%, one leaf's uplinks 25%, the spines 30%." in seen
    assert "any size" not in seen
    assert "of any size in: one leaf's uplinks, the spines." in text(endpoint=0.1, spine=None)
