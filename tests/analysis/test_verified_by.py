"""What verifies each part of a sign-off, where a hash chooses the spine."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.analysis.acceptance_runs import audited, in_order, run_of
from tests.analysis.runs import burn_in, launch_of
from tests.importers.wiring import exports
from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Waiver
from topodiag.analysis.sign_off import sign_off
from topodiag.topology.fabric import Fabric

HASHED = replace(exports.fabric(nodes=8, rails=2, spines=4, links=1), routing="ecmp")
CABLES = [(cable.a, cable.b) for cable in HASHED.cables]
TRUNKS = "cables between switches"


@cache
def diagnosis():
    fabric = Fabric(HASHED)
    return analyze(run_of(burn_in(launch=launch_of(fabric, command="diagnose"), fabric=fabric), HASHED))


def dump_of(cables):
    return analyze(audited(exports.wired(cables)))


def signed(*waivers, **runs):
    signoff = sign_off(in_order(**{"diagnose": diagnosis()} | runs), waivers, ["diagnosis"])
    return signoff.result, {(each.kind, each.by): each.count for each in signoff.verified}


def test_traffic_alone_leaves_the_spines_to_nothing():
    result, counts = signed()
    assert (result.verdict, counts["endpoints", "traffic"], counts[TRUNKS, None]) == ("incomplete", 16, 16)
    assert "switch:spine0" in result.coverage.not_verified and "nothing verifies" in result.incomplete[0]


@pytest.mark.parametrize("prefix", ["", "their-"])
def test_an_audit_verifies_them_by_whatever_names_it_has_for_the_switches(prefix):
    renamed = [tuple(end if "/" in end else prefix + end for end in cable) for cable in CABLES]
    result, counts = signed(audit=dump_of(renamed))
    assert (result.verdict, counts[TRUNKS, "audit"], result.coverage.not_verified) == ("pass", 16, ())


def test_the_latest_audit_verifies_no_spine_that_it_lacks():
    lacking = dump_of([cable for cable in CABLES if "spine3" not in cable])
    result, counts = signed(first=dump_of(CABLES), latest=lacking)
    assert (lacking.verdict, result.verdict, counts[TRUNKS, None]) == ("pass", "incomplete", 4)
    assert "switch:spine3" in result.coverage.not_verified


def test_a_cable_that_the_audit_misses_can_be_waived():
    lacking = dump_of([cable for cable in CABLES if cable != ("leaf0", "spine3")])
    (finding,) = lacking.findings
    assert signed(Waiver(finding.id, "on order"), audit=lacking)[0].verdict == "pass"


@pytest.mark.parametrize("subject, verdict", [("symbol errors", "pass"), ("optical power", "incomplete")])
def test_counters_of_errors_verify_the_cables_that_they_were_read_on(subject, verdict):
    read = replace(diagnosis(), watched_cables={subject: np.ones(len(CABLES), bool)})
    result, counts = signed(diagnose=read)
    assert (result.verdict, counts.get((TRUNKS, "counters"))) == (verdict, 16 if verdict == "pass" else None)
