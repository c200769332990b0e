"""The cabling audit, as a run with no measurements, so that every report and comparison works on it."""

import time
from dataclasses import replace

from topodiag.analysis.analyze import analyze
from topodiag.analysis.audit.cabling import Cabling, Move, merge_equally_slow, miswired
from topodiag.analysis.audit.pattern import HostPattern, check_speeds, check_uplinks, similar_links
from topodiag.analysis.audit.plan import PlanComparison
from topodiag.analysis.wording import listed
from topodiag.core.findings import Finding
from topodiag.errors import InputError
from topodiag.hostrange import abridge, natural_key
from topodiag.importers.wiring.survey import is_anonymous
from topodiag.journal.records import End, Launch, Notice, Notices, Record, Run
from topodiag.messages import counted
from topodiag.textfile import collector_paused
from topodiag.topology.model import Cable, Topology
from topodiag.version import __version__

_Faults = list[Finding | Move]


@collector_paused()
def audit(topology: Topology, plan: Topology | None = None, has_counters: bool = False) -> Run:
    """Compare a fabric with its plan, or else with its own prevailing pattern.

    With `has_counters`, readings of its ports will be added to the run, which then has those to check.
    """
    cabling = Cabling(topology)
    if not any(cabling.links.values()) or (plan and topology.lacks_rails and not plan.lacks_rails):
        problem = f"{topology.name} lists no cables, so there is nothing to audit"
        raise InputError(problem, "give the output of ibnetdiscover or iblinkinfo, or a cut sheet")
    if plan is None:
        faults, notes = _by_pattern(cabling)
    elif plan.endpoints:
        faults, notes = _against(cabling, Cabling(plan))
    else:
        faults, notes = _against_switches(cabling, plan)
    found = merge_equally_slow(cabling, [fault for fault in faults if isinstance(fault, Finding)])
    found += miswired(cabling, [fault for fault in faults if isinstance(fault, Move)])
    notices = list(map(_notice, found))
    for i, note in enumerate([*notes, *topology.notes]):
        notices.append(
            Notice("incomplete" if note in topology.incomplete else "note", f"audit-{i}", "", note)
        )
    if plan is topology or (plan and topology.is_design and topology.same_cables(plan)):
        message = "the plan was compared with itself, which shows no cable as built"
        notices.append(Notice("incomplete", "audit-of-plan", "", message, "audit a dump of the fabric"))
    if plan is None and not has_counters and all(len(links) < 2 for links in similar_links(cabling)):
        message = "no two cables are alike, so there was no pattern to check them against"
        notices.append(Notice("incomplete", "audit-of-nothing", "", message, "add --against PLAN"))
    now = time.time()
    launch = Launch(
        now,
        "audit",
        "none",
        tuple(range(len(topology.endpoints))),
        settings={"against": plan and plan.name, "of_design": plan is topology or topology.is_design},
        versions={"topodiag": __version__},
    )
    records: tuple[Record, ...] = launch, Notices(now, tuple(notices)), End(now)
    return Run(topology, lambda: records)


def with_cabling_warning(topology: Topology) -> Topology:
    """Return a topology that is to become the design, with a first note that names any cabling faults."""
    try:
        faults = [finding.id for finding in analyze(audit(topology)).findings]
    except InputError:  # it lists no cables, as a host file does
        return topology
    if not faults:
        return topology
    warning = (
        f"Warning: this cabling has {counted(len(faults), 'fault')}: {listed(faults)}. As a design it makes "
        "them look intended, so a slow or missing cable would pass. `topodiag topology audit` on the same "
        "file says what to repair; then dump and import it again."
    )
    return replace(topology, notes=(warning, *topology.notes))


def _by_pattern(cabling: Cabling) -> tuple[_Faults, list[str]]:
    pattern = HostPattern(cabling)
    faults: _Faults = [*pattern.moves(), *check_speeds(cabling), *pattern.missing(), *check_uplinks(cabling)]
    notes = [
        "With no plan, the cabling was compared with the fabric's own prevailing pattern. A mistake made "
        "everywhere, or a whole host or spine that is absent, shows only with --against PLAN."
    ]
    if not pattern.prevails or len(cabling.usual_rails) < 2:
        notes.append("Hosts' cables follow no pattern that shows which leaf each belongs on.")
    if pattern.undecided:
        which = abridge(sorted(pattern.undecided, key=natural_key))
        notes.append(f"Cabled unlike as many neighbours, so only a plan can say who is right: {which}.")
    if others := [n for n in cabling.rails_of if n not in cabling.peers and not is_anonymous(n)]:
        notes.append(f"Taken for other kinds of host, and checked only for speed: {abridge(others)}.")
    return faults, notes


def _against(cabling: Cabling, plan: Cabling) -> tuple[_Faults, list[str]]:
    comparison = PlanComparison(cabling, plan)
    if comparison.names.keys().isdisjoint(plan.topology.labels):
        theirs, ours = (abridge(side.topology.labels, 2) for side in (plan, cabling))
        problem = f"no endpoint of the plan ({theirs}) is in the fabric ({ours})"
        raise InputError(problem, "check that it is this fabric's plan, with the same host and NIC names")
    unplanned = comparison.unplanned_speeds()
    faults = [*comparison.faults(), *(f for f in check_speeds(cabling) if f.cables[0] in unplanned)]
    notes = [f"The cabling was compared with the plan {plan.topology.name}.", *comparison.all_notes()]
    if not plan.switches:
        faults += _by_pattern(cabling)[0]
        notes.append("The plan has no switches, so cables were compared with the fabric's own pattern.")
    elif plan.topology.lacks_rails:
        planned = set(comparison.endpoints.values())
        faults += [move for move in HostPattern(cabling).moves() if move.link.near not in planned]
    return faults, notes


def _against_switches(cabling: Cabling, plan: Topology) -> tuple[_Faults, list[str]]:
    """Compare the cables between switches with a plan of just those, and the hosts' with their pattern."""
    fabric = cabling.topology
    planned = {switch.name.casefold(): switch.name for switch in plan.switches}
    at_hosts = [
        Cable(label, planned[link.far.casefold()], b_port=link.far_port)
        for label in fabric.labels
        for link in cabling.links[label]
        if link.far.casefold() in planned
    ]
    if not at_hosts:
        problem = (
            f"the plan has no hosts, and none of its switches ({abridge(planned.values(), 2)}) is a leaf"
        )
        raise InputError(
            f"{problem} of the fabric", "check that it is this fabric's plan, with the same names"
        )
    labels = {cable.a for cable in at_hosts}
    endpoints = tuple(endpoint for endpoint in fabric.endpoints if endpoint.label in labels)
    whole = replace(plan, nodes=fabric.nodes, endpoints=endpoints, cables=(*at_hosts, *plan.cables))
    faults, notes = _against(cabling, Cabling(whole))
    pattern = HostPattern(cabling)
    notes.append("The plan has no hosts, so their cables were compared with the fabric's own pattern.")
    return [*faults, *pattern.moves(), *pattern.missing()], notes


def _notice(finding: Finding) -> Notice:
    return Notice(
        finding.severity,
        finding.kind,
        finding.target,
        finding.summary,
        finding.action,
        endpoints=finding.endpoints,
        cables=finding.cables,
        ratio=finding.ratio,
        measured=finding.measured,
        expected=finding.expected,
        repair=finding.repair,
        cause=finding.cause,
    )
