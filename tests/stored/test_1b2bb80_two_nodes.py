"""A diagnosis of two nodes, which release 1b2bb80 simulated with a shorter plan than today's.

Never write these files again with later code.
"""

from dataclasses import replace
from pathlib import Path

import topodiag
from topodiag.journal.records import PairRound

STORED = Path(__file__).with_name("1b2bb80") / "two-nodes"


def test_it_still_passes():
    assert topodiag.analyze(STORED).verdict == "pass"


def test_it_is_incomplete_without_its_last_rounds():
    run = topodiag.load_run(STORED)
    kept = [
        record for record in run.records() if not (isinstance(record, PairRound) and record.key.round > 9)
    ]
    result = topodiag.analyze(replace(run, records=lambda: kept))
    assert result.verdict == "incomplete" and "the journal lacks rounds" in result.incomplete[0]
