import pytest

from topodiag.control.deadline import Deadline
from topodiag.runner import sizing
from topodiag.runner.sizing import Settings, round_timeout_s, startup_timeout_s

RING_BYTES = 2**29


def plan(settings, usual, own=None):
    size = sizing.message_sizes(settings, usual, RING_BYTES)[-1]
    budget_s = round_timeout_s(settings, size, usual) / 2
    load = sizing.fitted_load(settings, size, own or usual, budget_s)
    load = sizing.timed_load(settings, load, sizing.group_s(load), sizing.LONGEST_ROUND_S, budget_s)
    return load, load.total_bytes / (own or usual) / 1e9


@pytest.mark.parametrize("agg_iters", [1, 8, 100])
@pytest.mark.parametrize("gbytes_per_s", [0.00125, 0.0125, 1.25, 50, 900])
def test_an_unsettled_round_takes_about_a_second_on_any_link_and_fits_in_memory(gbytes_per_s, agg_iters):
    load, seconds = plan(Settings(agg_iters=agg_iters), gbytes_per_s)
    assert 0.85 < seconds < 1.15
    assert load.size_bytes * agg_iters <= RING_BYTES


@pytest.mark.parametrize(("share", "seconds"), [(2, 0.2), (1, 0.2), (1 / 3, 0.2), (1 / 6, 0.4), (0.001, 0.8)])
def test_a_pair_with_a_very_slow_trial_is_timed_for_longer_within_a_limit(share, seconds):
    assert sizing.Pace(50, settled=True).round_s_for(50 * share) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("gbytes_per_s", "settled", "seconds"),
    [(50, True, 0.2), (50, False, 1), (0.1, True, 0.34), (0.0125, True, 1)],
)
def test_timing_is_brief_only_where_rates_have_settled_and_bursts_do_not_count(
    gbytes_per_s, settled, seconds
):
    assert sizing.Pace(gbytes_per_s, settled).round_s == pytest.approx(seconds, abs=0.01)


def test_a_slow_pair_gets_the_same_messages_and_fewer_of_them():
    (usual, _), (slow, seconds) = plan(Settings(), 50), plan(Settings(), 50, own=5)
    assert slow.size_bytes == usual.size_bytes
    assert 0.9 < seconds < 1.1


def test_a_crawling_pair_still_ends_within_the_deadline():
    assert plan(Settings(sizes=(2**30,), iters=20, timeout_s=10), 50, own=0.001)[1] <= 5


def test_long_work_is_done_whole_unless_the_user_set_a_deadline():
    assert plan(Settings(sizes=(2**30,), iters=10_000), 50)[0].iters == 10_000


def test_small_messages_saturate_a_slow_link_but_not_a_fast_one():
    assert [sizing.is_saturating(2**20, 1, rate) for rate in (0.0125, 50)] == [True, False]
    assert sizing.is_saturating(32 * 2**20, 1, 400)


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ([], 300),
        (["--timeout", "2"], 30),
        (["--timeout=2m"], 480),
        (["--timeout"], 300),
        (["--timeout", "x"], 300),
    ],
)
def test_the_start_up_deadline_follows_the_rounds(flags, seconds):
    assert startup_timeout_s(["bisection", *flags]) == seconds


def test_time_spent_stopped_is_not_held_against_others():
    looks = iter([0, 0.5, 600, 601, 602])
    deadline = Deadline(3, clock=lambda: next(looks))
    assert [deadline.passed() for _ in range(4)] == [False, False, False, True]
