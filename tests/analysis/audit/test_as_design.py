"""Importing a dump that has cabling faults."""

from tests.report.examples import quantum_2, swapped, unplugged
from topodiag.analysis.audit.run import with_cabling_warning
from topodiag.topology.layout import assume_wiring


def test_faults_are_named_and_healthy_or_undescribed_cabling_gets_no_warning():
    healthy = quantum_2()
    faulty = unplugged(swapped(healthy, "dgx01/rail0", "dgx01/rail1"), "leaf2:33")
    (warning,) = with_cabling_warning(faulty).notes
    assert all(words in warning for words in ("3 faults", "miswired:dgx01/rail0", "uplinks:leaf2"))
    for topology in healthy, assume_wiring("hosts", healthy.endpoints):
        assert with_cabling_warning(topology).notes == ()
