"""Importing a dump that has cabling faults."""

from tests.report.examples import quantum_2, swapped, unplugged
from topodiag.analysis.audit.as_design import with_cabling_warning
from topodiag.topology.assumed import assume_wiring


def test_faults_are_named_and_sound_or_undescribed_cabling_gets_no_warning():
    sound = quantum_2()
    faulty = unplugged(swapped(sound, "dgx01/rail0", "dgx01/rail1"), "leaf2:33")
    (warning,) = with_cabling_warning(faulty).notes
    assert all(words in warning for words in ("3 faults", "miswired:dgx01/rail0", "uplinks:leaf2"))
    for topology in sound, assume_wiring("hosts", sound.endpoints):
        assert with_cabling_warning(topology).notes == ()
