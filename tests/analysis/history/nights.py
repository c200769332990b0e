"""Run folders of nightly diagnoses, made from the flow model and called measured."""

from dataclasses import replace

from tests.analysis.runs import FABRIC, START, endpoints_of, one_step
from topodiag.journal.records import Run
from topodiag.journal.writer import save_run

DAY_S = 86400


def night(folder, day, *faults, nodes=None, topology=FABRIC.topology, **launch):
    """Store a diagnosis as `folder/DAY`, and return its folder."""
    records = one_step(*faults, endpoints=nodes and endpoints_of(*nodes), **launch)
    records = [replace(record, time=START + day * DAY_S) for record in records]
    return save_run(Run(topology, lambda: records), folder / f"{day:03}").folder
