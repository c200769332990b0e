"""The audits that release 1b2bb80 stored still open, whole. Never write these files again with later code.

That release audited one miscabled fabric twice, with and without plan.yaml, and wrote each worklist.csv.
Its journals have the repairs only as sentences.
"""

import csv
from pathlib import Path

import pytest

import topodiag
from topodiag.analysis.audit.run import audit
from topodiag.journal.records import Notices
from topodiag.topology.model import ConnectUplinks, RestoreSwitch, Swap

STORED = Path(__file__).with_name("1b2bb80")


def repairs(run):
    (record,) = (record for record in run.records() if isinstance(record, Notices))
    return {(notice.kind, notice.target): notice.repair for notice in record.notices if notice.repair}


@pytest.mark.parametrize(
    ("folder", "plan", "kinds"),
    [
        ("audit", None, {Swap, ConnectUplinks}),
        ("audit-against-plan", "plan.yaml", {Swap, ConnectUplinks, RestoreSwitch}),
    ],
)
def test_an_audit_has_the_repairs_of_a_new_one(folder, plan, kinds):
    run = topodiag.load_run(STORED / folder)
    assert set(map(type, repairs(run).values())) == kinds
    assert repairs(run) == repairs(audit(run.topology, plan and topodiag.load_topology(STORED / plan)))


@pytest.mark.parametrize("folder", ["audit", "audit-against-plan"])
def test_an_audit_gives_the_same_work_list(folder):
    then = csv.DictReader((STORED / folder / "worklist.csv").read_text().splitlines())
    now = csv.DictReader(topodiag.render_report(STORED / folder, "csv").splitlines())
    for old, new in zip(then, now, strict=True):
        del old["action"]  # its wording is free
        assert old.items() <= new.items()
