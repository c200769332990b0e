"""A short burn-in, and what its journal must hold however often it was restarted."""

from topodiag.journal.reader import open_run
from topodiag.journal.records import End, Launch, PairRound, StepEnd


def write_suite(folder, **length):
    lines = [f"{key}: {value}" for key, value in length.items()]
    lines += ["report: worklist", "steps:", "  - bisection: {size: 2M, iters: 2}"]
    (folder / "suite.yaml").write_text("\n".join(lines))


def journal_text(run):
    path = run / "journal.jsonl"
    return path.read_text() if path.exists() else ""


def launches(run):
    return [record for record in open_run(run).records() if isinstance(record, Launch)]


def assert_every_round_once(run, cycles=None):
    records = list(open_run(run).records())
    keys = [record.key for record in records if isinstance(record, PairRound)]
    ends = [record.cycle for record in records if isinstance(record, StepEnd)]
    assert len(set(keys)) == len(keys)
    assert (
        ends
        == [key.cycle for key in keys if not (key.attempt or key.round)]
        == list(range(cycles or len(ends)))
    )
    assert any(isinstance(record, End) for record in records)
