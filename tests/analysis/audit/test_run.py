"""An audit as a run: a file that was cut short, and a design that has faults."""

from dataclasses import replace

from tests.report.examples import quantum_2, swapped, unplugged
from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.run import audit, with_cabling_warning
from topodiag.topology.layout import assume_wiring


def test_a_file_that_lacks_cables_makes_the_audit_incomplete_however_that_is_worded():
    result = analyze(audit(replace(quantum_2(), notes=("one", "two"), incomplete=("two",))))
    assert result.verdict == "incomplete" and len(result.incomplete) == 1 and "two" in result.incomplete[0]


def test_faults_are_named_and_healthy_or_undescribed_cabling_gets_no_warning():
    healthy = quantum_2()
    faulty = unplugged(swapped(healthy, "dgx01/rail0", "dgx01/rail1"), "leaf2:33")
    (warning,) = with_cabling_warning(faulty).notes
    assert all(words in warning for words in ("3 faults", "miswired:dgx01/rail0", "uplinks:leaf2"))
    for topology in healthy, assume_wiring("hosts", healthy.endpoints):
        assert with_cabling_warning(topology).notes == ()
