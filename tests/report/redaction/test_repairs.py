"""A finding's repair is redacted like the rest, and still fits the redacted topology."""

from dataclasses import replace

from tests.report.examples import audit_of, quantum_2, swapped, unplugged
from topodiag.report.redaction.redact import redact
from topodiag.report.view import View
from topodiag.topology.model import Cable, Switch
from topodiag.topology.repair import ConnectUplinks, Port, RestoreSwitch, Swap


def test_a_repair_names_only_stand_ins():
    fabric = quantum_2()
    plan = replace(
        fabric, switches=(*fabric.switches, Switch("annex")), cables=(*fabric.cables, Cable("leaf0", "annex"))
    )
    result = audit_of(unplugged(swapped(fabric, "dgx01/rail0", "dgx01/rail1"), "leaf2:34"), plan)
    wordless = tuple(replace(finding, summary="", action="") for finding in result.findings)
    view = redact(View(replace(result, findings=wordless)))
    alias = {name: stand_in for stand_in, name in view.redaction_key.items()}
    a, b = (Port(f"{alias['dgx01']}/rail{rail}") for rail in range(2))
    uplink = Port(alias["leaf2"], "34"), Port(alias["spine0"], "6")
    assert {finding.repair for finding in view.result.findings} == {
        Swap(a, b),
        Swap(b, a),
        ConnectUplinks(1, (uplink,), planned=True),
        RestoreSwitch(alias["annex"]),
    }
    assert alias["annex"].startswith("switch-")
