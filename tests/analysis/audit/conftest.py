import json

import pytest

from tests.importers.wiring import exports
from topodiag.journal.reader import open_run
from topodiag.journal.records import Notices


@pytest.fixture
def audit(cli, saved, tmp_path_factory):
    """Audit a fabric as ibnetdiscover prints it; return its findings by id, each with its stored `repair`."""

    def run(topology, plan=None, describe=None, export=exports.ibnetdiscover):
        text = export(topology, describe) if describe else export(topology)
        against = ["--against", saved(plan, "plan")] if plan else []
        folder = tmp_path_factory.mktemp("audit") / "run"
        status, out, error = cli("topology", "audit", saved(text), "--json", "--out", folder, *against)
        assert error == ""
        findings = {finding["id"]: finding for finding in json.loads(out)["findings"]}
        assert status == any(finding["severity"] == "fail" for finding in findings.values())
        (record,) = (record for record in open_run(folder).records() if isinstance(record, Notices))
        repairs = {f"{notice.kind}:{notice.target}": notice.repair for notice in reversed(record.notices)}
        return {name: finding | {"repair": repairs[name]} for name, finding in findings.items()}

    return run
