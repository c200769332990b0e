"""Notices that many ranks write, as few lines and findings."""

from tests.analysis.runs import (
    FABRIC,
    LABELS,
    START,
    burn_in,
    ids,
    launch_of,
    one_step,
    result_of,
    with_notices,
)
from topodiag.journal.records import (
    Notice,
    Notices,
)


def test_an_interruption_is_forgotten_once_the_run_goes_on():
    first, *rest = burn_in()
    stop = Notices(START, (Notice("incomplete", "interrupted", "", "told to stop"),))
    assert "told to stop" in result_of([first, *rest[:3], stop]).incomplete
    assert result_of([first, *rest[:3], stop, launch_of(), *rest[3:]]).verdict == "pass"


def test_what_every_rank_says_is_one_line():
    notices = [
        Notice("incomplete", "socket", name, f"{name} fell back", "load the driver") for name in LABELS
    ]
    (reason,) = result_of(with_notices(one_step(), *notices, *notices)).incomplete
    assert reason == "gpu001/mlx5_0 fell back (the same on gpu[001-016]); load the driver"


def test_messages_that_differ_only_in_their_numbers_stay_few():
    notices = [Notice("note", "rate", LABELS[n % 32], f"read {n} GB/s") for n in range(5000)]
    notes = [note for note in result_of(with_notices(one_step(), *notices)).notes if "GB/s" in note]
    assert len(notes) == 8
    assert "similar on gpu[001-016]" in notes[-1]


def test_a_fault_of_most_hosts_is_one_finding_and_that_of_a_few_is_one_each():
    notices = [
        Notice("warn", "node", node.name, f"{node.name} lacks GPUDirect") for node in FABRIC.topology.nodes
    ]
    assert ids(result_of(with_notices(one_step(), *notices))) == [f"cluster:{FABRIC.topology.name}"]
    assert ids(result_of(with_notices(one_step(), *notices[:2] * 8))) == ["node:gpu001", "node:gpu002"]
