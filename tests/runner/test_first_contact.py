"""What is tried when every pair is slow. The rates are made up; test_nccl_over_hcas.py has NCCL's own."""

from collections import defaultdict
from types import SimpleNamespace

import pytest

from tests.probe.machines import topology_of
from topodiag.journal.records import Launch
from topodiag.probe.binding import Binding
from topodiag.runner import first_contact
from topodiag.runner.communicators import Group
from topodiag.runner.first_contact import LARGER_CHUNKS, PINNING, FirstContact
from topodiag.runner.path_evidence import Teardown
from topodiag.runner.sizing import Settings
from topodiag.schedule.collectives import split_profile
from topodiag.schedule.rounds import PINNED, SITE
from topodiag.topology.fabric import Fabric

LINE = 50.0
LARGE = {"NCCL_P2P_NET_CHUNKSIZE": "524288"}


def pair(ends, profile):
    return Group(tuple(Binding(end, f"gpu{end}", end, str(end), gbytes_per_s=LINE) for end in ends), profile)


def measured(rates):
    return SimpleNamespace(
        pairs=list(rates),
        gbytes_per_s=lambda: rates,
        run=lambda paces: None,
        saturating=True,
        notices=[],
        teardowns=defaultdict(lambda: Teardown(False)),
    )


def first_contact_of(settings):
    fabric = Fabric(topology_of(["gpu1", "gpu2"]))
    launch = Launch(0, "bisection", "nccl", tuple(range(16)), nccl_settings=settings)
    workers = SimpleNamespace(coordinator=SimpleNamespace(while_busy=lambda work: work()))
    return FirstContact(workers, fabric, launch, pair)


@pytest.mark.parametrize(
    ("shares", "suspected"),
    [([0.5], True), ([0.5, 0.95], False), ([0.5, 0.5], True), ([0.5, 0.5, 0.95, 0.95], True)],
)
def test_no_setting_is_suspected_for_one_slow_pair_beside_a_fast_one(monkeypatch, shares, suspected):
    probes = []
    monkeypatch.setattr(first_contact, "PairMeasurement", lambda *args: probes.append(args) or measured({}))
    rates = {pair((end, 8 + end), PINNED): LINE * share for end, share in enumerate(shares)}
    first_contact_of({}).review_pairs(measured(rates), Settings())
    assert bool(probes) == suspected


@pytest.mark.parametrize(
    ("ours", "large", "site", "settings", "notices", "large_rounds", "variables"),
    [
        (0.95, 0.95, 0.95, {}, [], 0, {}),
        (0.5, 0.95, 0.5, {}, [LARGER_CHUNKS], 2, LARGE),
        (0.5, 0.55, 0.5, {}, [], 1, {}),
        (0.3, 0.5, 0.3, {}, [LARGER_CHUNKS], 3, LARGE),
        (0.3, 0.5, 0.95, {}, [LARGER_CHUNKS, PINNING], 3, LARGE),
        (0.5, 0.95, 0.5, LARGE, [], 0, {}),
    ],
    ids=["fast", "cured", "no better", "better but slow", "the site is better still", "set already"],
)
def test_larger_chunks_are_tried_once_and_kept_if_clearly_faster(
    monkeypatch, ours, large, site, settings, notices, large_rounds, variables
):
    tried = []

    def measurement(_workers, _round, pairs, _settings):
        base, added = split_profile(pairs[0].profile)
        tried.append(added)
        return measured(dict.fromkeys(pairs, LINE * (site if base == SITE else large if added else ours)))

    monkeypatch.setattr(first_contact, "PairMeasurement", measurement)
    contact, kinds = first_contact_of(settings), []
    while PINNING not in kinds:
        first_round = measurement(None, None, [pair((0, 8), contact.pinned_profile)], None)
        if not (notice := contact.review_pairs(first_round, Settings())):
            break
        kinds.append(notice.kind)
    assert kinds == notices
    assert [added for added in tried if added] == [LARGE] * large_rounds
    assert split_profile(contact.pinned_profile) == (PINNED, variables)
