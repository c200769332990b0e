"""Make one run of a set of nccl-tests logs.

A trial on two hosts becomes a round of one pair, in a step with the trials that it can be compared with.
Any other trial gives its bandwidths to the report, and is not analyzed.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from topodiag.errors import InputError
from topodiag.hostrange import abridge, hosts_named_in, match_hosts, natural_key
from topodiag.importers.imported_run import (
    build_run,
    find_nodes,
    host_view,
    not_compared,
    round_of_one_pair,
    unlike_runs,
)
from topodiag.importers.log_clues import LINK_LOCAL, ROUTABLE_GID, clues_in
from topodiag.importers.nccl_tests.output import Trial, bandwidth, sweep
from topodiag.importers.nccl_tests.paths import (
    NVLINK,
    SOCKETS,
    NicUse,
    NvlinkUse,
    SlowVersion,
    line_rates,
    path_notices,
    slow_versions,
)
from topodiag.importers.nccl_tests.settings import error_of, logged_runs
from topodiag.journal.records import CollectiveRound, CollectiveRow, Key, Notice, PairRound, Run, Status
from topodiag.topology.model import Marks, Topology
from topodiag.units import format_size, format_speed

_PAIRWISE = "to find a faulty part, give runs on two hosts at a time, or use `topodiag diagnose`"

SMALLEST_ANALYZED_BYTES = 2**20
"""Under this a run times latency, and a link at half rate reads much like a healthy one."""
_PLATEAU_BYTES = 2**30
"""From here on, bandwidth no longer grows with size."""
_SATURATING_BYTES = 2**27
_SATURATING_US = 5000.0

_FROM_ROOT = ("broadcast", "scatter")
_TO_ROOT = ("reduce", "gather")
# Both are made of sends and receives, and between two ranks they move the same bytes.
_POINT_TO_POINT = ("sendrecv", "all_to_all")
_HIERARCHICAL = ("all_reduce", "all_gather", "reduce_scatter")
_ADVICE = re.compile(r" ?\(run with NCCL_DEBUG=\w+ for details\)")


def trials_run(
    trials: Sequence[Trial], topology: Topology | None, file_notices: Sequence[Notice], require_all: bool
) -> Run:
    """Return the run that the trials make together, with notices about their files."""
    speakers = (log.host for trial in trials for log in trial.nccl_logs if log.host and not trial.hosts)
    hosts = {*speakers, *(host for trial in trials for host in trial.hosts)}
    paired = [trial for trial in trials if _is_pair(trial)]
    others = [trial for trial in trials if not _is_pair(trial)]
    nics = NicUse(trials, topology)
    nvlink = NvlinkUse(trials, paired, topology)
    kinds, slow = _comparable(paired, nics, nvlink, (topology.marks if topology else Marks()).peer_warn)
    networked = [trial for trial in paired if nvlink.route(trial) != NVLINK]
    above_line = _above_line(networked, hosts, topology) if topology else []
    view, endpoint_of = host_view(hosts, topology, bool(above_line) or any(map(nics.off_path, paired)))
    notices = [
        *file_notices,
        *_comparison_notices(kinds),
        *(notice for trial in others for notice in _why_no_pair(trial)),
    ]
    notices += [*above_line, *nics.notices(), *(notice for version in slow for notice in version.notices())]
    notices += [*nvlink.notices(), *_warnings(trials)]
    notices += _wrong_results(trials, view, endpoint_of)
    notices += path_notices(trials, view, endpoint_of, topology)
    notices += clues_in(logged_runs(kinds, endpoint_of), view)
    if topology and view is not topology:
        notices += _merged_rails(trials, topology, view, endpoint_of, require_all)
    versions = sorted({version for trial in trials for version in trial.nccl_versions})
    if len(versions) > 1 and not slow:
        notices.append(Notice("note", "versions", "", f"the runs mix NCCL {' and '.join(versions)}"))
    rounds: list[PairRound | CollectiveRound] = []
    for step, like in enumerate(kinds.values()):
        rounds += _pair_rounds(step, like, endpoint_of, nvlink.profile)
    # A single pair has nothing to be compared with, so its bandwidths are what there is to show.
    shown = trials if len({frozenset(trial.hosts) for trial in trials}) == 1 else others
    for number, trial in enumerate(trial for trial in shown if trial.hosts and trial.largest_rows()):
        rounds.append(
            CollectiveRound(Key(step=len(kinds), round=number), 0.0, _collective_rows(trial, endpoint_of))
        )
    return build_run(
        "nccl-tests",
        view,
        endpoint_of.values(),
        rounds,
        notices,
        rails_chosen=view is topology,
        # With several GPUs a host, bus bandwidth mixes NVLink with the NICs, each program in its own way.
        held_to_line_rate=all(
            kind.gpus == (1, 1) and kind.route != SOCKETS and not kind.apart for kind in kinds if kind
        ),
        versions={"nccl": ", ".join(versions)} if versions else {},
    )


class Kind(NamedTuple):
    """What two runs must share for their bandwidths to be compared."""

    operation: str
    gpus: tuple[int, ...]
    groups: int
    size_bytes: int
    route: str
    """What the run took instead of RDMA, if anything."""
    apart: str
    """What else the log shows that could explain its bandwidth, such as `with NCCL 2.21.5`."""

    def __str__(self) -> str:
        size = format_size(self.size_bytes) + (" or more" if self.size_bytes == _PLATEAU_BYTES else "")
        gpus = "+".join(map(str, self.gpus))
        route = self.route and f" over {self.route}"
        return f"{self.operation} on {gpus} GPUs at {size}{route} {self.apart}".rstrip()


def _comparable(
    trials: Sequence[Trial], nics: NicUse, nvlink: NvlinkUse, share: float
) -> tuple[dict[Kind | None, list[Trial]], list[SlowVersion]]:
    """Group like runs, and keep apart those whose logs show another NIC, or a version that is always slow."""
    apart = {id(trial): "on other NICs than the topology's" for trial in trials if nics.off_path(trial)}

    def kinds() -> dict[Kind | None, list[Trial]]:
        return _sort_by_kind(trials, nvlink.route, lambda trial: apart.get(id(trial), ""))

    for like in kinds().values():
        apart |= {id(trial): "on other NICs than most" for trial in nics.slow_on_unusual_nics(like, share)}
    slow = [version for like in kinds().values() for version in slow_versions(like, share)]
    apart |= {id(trial): f"with NCCL {version.version}" for version in slow for trial in version.trials}
    return kinds(), slow


def _above_line(trials: Sequence[Trial], hosts: Collection[str], topology: Topology) -> list[Notice]:
    """Explain a bandwidth above the line rate, where the definition of bus bandwidth does."""
    nodes, line_of = find_nodes(hosts, topology), line_rates(topology)
    for trial in trials:
        if _outruns_wire(trial, line := min(line_of[nodes[host]] for host in trial.hosts)):
            message = (
                f"{trial.place}: {format_speed(bandwidth(trial))} is above the hosts' line rate of "
                f"{format_speed(line)}. That is no error: {trial.operation()}'s busbw over several GPUs "
                "a host can exceed the wire, since it counts bytes that stay inside each host"
            )
            return [Notice("note", "busbw", "", message, "to measure the link, run sendrecv_perf with -g 1")]
    return []


def _warnings(trials: Sequence[Trial]) -> Iterator[Notice]:
    """Quote NCCL's warnings in runs that did not die, each set once."""
    warned = {tuple(trial.warnings): trial for trial in reversed(trials) if trial.warnings and not trial.died}
    for trial in warned.values():
        yield Notice(
            "note",
            "nccl-warn",
            "",
            f"{trial.place}: {_quote_warnings(trial)}",
            "" if trial.finished else _what_it_points_to(trial),
        )


def _what_it_points_to(trial: Trial) -> str:
    """Return the meaning and the fix of a run's error, for a run that gives no finding."""
    said = error_of(trial, trial.nccl_logs)
    if said and said.lost_packets and any(log.link_local_gid for log in trial.nccl_logs):
        return f"It used {LINK_LOCAL}. {ROUTABLE_GID}"
    return f"{said.meaning} {said.fix}".strip() if said and said.fix else ""


def _collective_rows(trial: Trial, endpoint_of: Mapping[str, int]) -> tuple[CollectiveRow, ...]:
    hosts = sorted(set(trial.hosts), key=natural_key)
    group = f"{'node' if len(hosts) == 1 else 'hosts'}:{abridge(hosts)}"
    members = tuple(range(len(trial.hosts)))
    endpoints = tuple(sorted({endpoint_of[host] for host in hosts}))
    operation = trial.operation()
    return tuple(
        CollectiveRow(
            operation,
            group,
            members,
            endpoints,
            row.size_bytes,
            *row.timings[0],
            dtype={"float": "float32", "double": "float64", "half": "float16"}.get(row.dtype, row.dtype),
            redop=None if row.redop == "none" or operation == "sendrecv" else row.redop,
            in_place=row.out_of_place is None,
        )
        for row in trial.largest_rows()
    )


def _comparison_notices(kinds: Mapping[Kind | None, Sequence[Trial]]) -> Iterator[Notice]:
    """Say where pairs could not be compared with the rest."""
    kinds = {kind: like for kind, like in kinds.items() if kind}
    if len(kinds) < 2:
        return
    yield unlike_runs((kind, len(like)) for kind, like in kinds.items())
    networked = {kind: like for kind, like in kinds.items() if kind and kind.route != NVLINK}
    met = {kind: {frozenset(trial.hosts) for trial in like} for kind, like in networked.items()}
    compared = {pair for its in met.values() if len(its) > 1 for pair in its}
    for kind, its in met.items():
        if compared and not its <= compared:
            yield not_compared(kinds[kind][0].place, kind)


def _why_no_pair(trial: Trial) -> Iterator[Notice]:
    """Say why a run gave no pair."""
    n_hosts = len(set(trial.hosts))
    if trial.died:
        action = _what_it_points_to(trial) or (_PAIRWISE if n_hosts > 2 else "")
        yield Notice("incomplete", "died", "", _how_it_died(trial), action)
    elif not trial.rows and not trial.finished:
        return  # NCCL's log alone
    elif not trial.hosts or not trial.finished:
        lacks = "its end" if trial.hosts else "its list of devices"
        message = f"{trial.place}: the log is cut short: it lacks {lacks}, so the run was not analyzed"
        yield Notice("incomplete", "cut short", "", message, "give the whole output, or run it again")
    elif n_hosts == 2 or not trial.largest_rows():
        least = format_size(SMALLEST_ANALYZED_BYTES)
        message = f"{trial.place}: no message reached {least}, so the run says nothing of bandwidth"
        yield Notice("incomplete", "small messages", "", message, "run it again with -e 1G")
    elif n_hosts == 1:
        message = "a run on one host gives bandwidths, and they were not analyzed"
        yield Notice("note", "collective", "", message)
    else:
        message = "a collective over more than two hosts gives bandwidths, and they were not analyzed"
        yield Notice("note", "collective", "", message, _PAIRWISE)


def _wrong_results(
    trials: Sequence[Trial], view: Topology, endpoint_of: Mapping[str, int]
) -> Iterator[Notice]:
    """Report wrong elements. They are summed over the ranks, so the log does not say who held them."""
    for trial in trials:
        if trial.corrupt:
            hosts = sorted(set(trial.hosts), key=natural_key)
            target = view.labels[endpoint_of[hosts[0]]] if len(hosts) == 1 else ""
            message = f"{trial.place}: nccl-tests found wrong results on {abridge(hosts) or 'its hosts'}"
            action = "run `topodiag diagnose` on these hosts, which names the receiver of wrong bytes"
            yield Notice("fail", "corruption", target, message, action)


def _merged_rails(
    trials: Sequence[Trial],
    topology: Topology,
    view: Topology,
    endpoint_of: Mapping[str, int],
    require_all: bool,
) -> Iterator[Notice]:
    """Say that hosts stand for their rails, and which of them ran on too few GPUs to have used them all."""
    message = "the logs name hosts and not NICs, so each node counts as one endpoint, and no rail is blamed"
    yield Notice("note", "rails", "", message)
    rails = Counter(endpoint.node for endpoint in topology.endpoints)
    most: Counter[str] = Counter()
    for trial in trials:
        for host, gpus in Counter(trial.hosts).items():
            node = view.endpoints[endpoint_of[host]].node
            most[node] = max(most[node], gpus)
    if spare := [node for node in rails if 0 < most[node] < rails[node]]:
        message = (
            f"the runs used fewer GPUs than there are rails on {abridge(spare)}, so some may be untested"
        )
        yield Notice("incomplete" if require_all else "note", "rails", "", message)


# Logs read together: what one file leaves out, another or its own name may say


def settle(trials: Sequence[Trial], others: Sequence[Path]) -> tuple[list[Trial], list[Path], list[Notice]]:
    """Return the runs, each once and with its hosts; the files that are no logs; and what is missing."""
    trials = _without_torn_preambles(_without_copies(trials))
    _adopt_logs(trials)
    for trial in trials:
        trial.hosts = trial.hosts or _logged_hosts(trial)
    hosts = {host for trial in trials for host in trial.hosts}
    met = {frozenset(trial.hosts) for trial in trials}
    for trial in trials:
        if not trial.hosts and len(named := hosts_named_in(trial.file.name, hosts)) == 2:
            trial.hosts = named if trial.died else []
    _mark_excerpts(trials)
    if not any(trial.hosts or trial.nccl_logs for trial in trials):
        trial = trials[0]
        problem = "the run names no hosts: " + (trial.error or "the file lacks lines under `Using devices`")
        raise InputError(problem, "give the whole output of a run that started", trial.file, trial.line)
    rest, notices = [], list(_singletons(trials))
    for file in others:
        named = hosts_named_in(file.name, hosts)
        if len(named) == 2 and frozenset(named) not in met:
            message = f"{file.name} holds no run, so {named[0]} and {named[1]} were not measured together"
            notices.append(Notice("incomplete", "no run", "", message, "run that pair again"))
        else:
            rest.append(file)
    if not any(trial.rows or trial.died or trial.finished for trial in trials):
        message = "there are NCCL's own lines but no results, so only the path was checked"
        notices.append(Notice("incomplete", "no results", "", message, "give the output of nccl-tests too"))
    return trials, rest, notices


def _without_copies(trials: Sequence[Trial]) -> list[Trial]:
    """Drop a run's JSON where its text is there too, as a copy would pass for a second opinion."""

    def identity(trial: Trial) -> object:
        return frozenset(trial.processes), trial.operation()

    printed = {identity(trial) for trial in trials if trial.line}
    return [trial for trial in trials if trial.line or identity(trial) not in printed]


def _adopt_logs(trials: Sequence[Trial]) -> None:
    """Give a run what its processes logged in files of their own, as with NCCL_DEBUG_FILE or -J."""
    runs: dict[tuple[str, int], list[Trial]] = {}
    for trial in trials:
        for host, pid in trial.processes:
            runs.setdefault((host.partition(".")[0], pid), []).append(trial)
    for alone in (trial for trial in trials if not (trial.hosts or trial.rows)):
        logs, alone.nccl_logs = alone.nccl_logs, ()
        for log in logs:
            # Containers reuse process ids, and then nothing says which run a log belongs to.
            owners = runs.get((log.host.partition(".")[0], log.pid), [])
            (owners[0] if len(owners) == 1 else alone).nccl_logs += (log,)


def _mark_excerpts(trials: Sequence[Trial]) -> None:
    """Take a log that stops for a partial copy, unless other hosts' logs of that program lie beside it."""
    ran: dict[tuple[str, int], set[frozenset[str]]] = {}
    for trial in trials:
        ran.setdefault((trial.operation(), len(trial.hosts)), set()).add(frozenset(trial.hosts))
    for last in {trial.file: trial for trial in trials}.values():
        last.excerpt |= bool(last.largest_rows()) and len(ran[last.operation(), len(last.hosts)]) == 1


def _logged_hosts(trial: Trial) -> list[str]:
    """Return each rank's host from NCCL's lines, for a run whose list of devices is lost."""
    if not (trial.rows or trial.died):
        return []
    host_of = {
        connection.src if connection.direction == "send" else connection.dst: log.host
        for log in trial.nccl_logs
        for connection in log.connections
        if log.host
    }
    peers = {connection.peer for log in trial.nccl_logs for connection in log.connections}
    return [host for _, host in sorted(host_of.items())] if peers <= host_of.keys() else []


def _without_torn_preambles(trials: Sequence[Trial]) -> list[Trial]:
    """Drop the first lines of one-rank runs that started together: each looks like a run that died."""
    files = {trial.file for trial in trials if len(trial.hosts) == 1}
    return [t for t in trials if t.file not in files or t.hosts or t.rows or t.error or t.nccl_logs]


def _singletons(trials: Sequence[Trial]) -> Iterator[Notice]:
    """Say where a job seems to have started several copies of a program that knows nothing of MPI."""
    alone = [trial for trial in trials if len(trial.hosts) == 1]
    in_file = Counter(trial.file for trial in alone)
    only_such = not any(len(trial.hosts) > 1 for trial in trials)
    if copies := [trial for trial in alone if in_file[trial.file] > 1 or (only_such and len(alone) > 1)]:
        message = (
            f"{copies[0].file.name}: {len(copies)} runs had one rank each, so nothing passed between them"
        )
        action = "if this was one job, build nccl-tests with MPI=1, against the MPI that launches it"
        yield Notice("incomplete", "singletons", "", message, action)


# Trials on two hosts


def _is_pair(trial: Trial) -> bool:
    """Tell whether a run says anything about the path between just two hosts."""
    if len(set(trial.hosts)) != 2:
        return False
    return trial.died or (trial.finished and _largest(trial) >= SMALLEST_ANALYZED_BYTES)


def _sort_by_kind(
    trials: Sequence[Trial], route: Callable[[Trial], str], apart: Callable[[Trial], str]
) -> dict[Kind | None, list[Trial]]:
    """Group like runs, the network's first. One that died joins the largest group on their route."""
    found = [None if trial.died else _kind(trial, route(trial), apart(trial)) for trial in trials]
    counts = Counter(filter(None, found))
    commonest = {kind.route == NVLINK: kind for kind, _ in reversed(counts.most_common())}
    kinds: dict[Kind | None, list[Trial]] = {}
    for trial, kind in zip(trials, found, strict=True):
        kinds.setdefault(kind or commonest.get(route(trial) == NVLINK), []).append(trial)
    return dict(sorted(kinds.items(), key=lambda item: item[0] is not None and item[0].route == NVLINK))


def _pair_rounds(
    step: int, trials: Sequence[Trial], endpoint_of: Mapping[str, int], profile: Callable[[Trial], str]
) -> Iterator[PairRound]:
    """Yield a round for each run."""
    rows = [row for trial in trials if not trial.died for row in trial.largest_rows()]
    saturating = not rows or (
        rows[0].size_bytes >= _SATURATING_BYTES
        or median(row.timings[0].time_us for row in rows) >= _SATURATING_US
    )
    for number, trial in enumerate(trials):
        hosts = _flows(trial)
        key, flows = Key(step=step, round=number), [(endpoint_of[a], endpoint_of[b]) for a, b in hosts]
        queue_pairs = [_queue_pairs(trial, a, b) for a, b in hosts]
        if trial.died:
            status = Status.FAILED if trial.error else Status.TIMED_OUT
            round_ = round_of_one_pair(key, flows, [], status, _how_it_died(trial), queue_pairs)
        else:
            round_ = round_of_one_pair(key, flows, sweep(trial), Status.OK, "", queue_pairs)
        yield replace(round_, profile=profile(trial), saturating=saturating)


def _queue_pairs(trial: Trial, sender: str, receiver: str) -> int:
    """Count the queue pairs from one host to the other, as either's log shows them; 0 if neither does."""
    settings = (variables.get("NCCL_IB_QPS_PER_CONNECTION", "") for variables in trial.variables)
    each = max((int(text) for text in settings if re.fullmatch("[1-9][0-9]{0,2}", text)), default=1)
    verbs = [c for log in trial.nccl_logs for c in log.connections if (c.network or "").startswith("IB")]
    if trial.operation() in _POINT_TO_POINT:  # the rings that older releases connect at the start stay idle
        verbs = [c for c in verbs if "/Shared" in c.via] or verbs
    host_of = match_hosts({c.host for c in verbs}, (sender, receiver))
    counts = []
    for end in (sender, "send"), (receiver, "receive"):
        own = (c for c in verbs if (host_of.get(c.host), c.direction) == end)
        # A connection over fused NICs has queue pairs on each.
        counts.append(sum({(c.pid, c.channel, c.src, c.dst): len(c.nics) or 1 for c in own}.values()))
    return each * max(counts)


def _how_it_died(trial: Trial) -> str:
    """Say where a run stopped, and what it said."""
    when = f"after {format_size(_largest(trial))}" if trial.largest_rows() else "before its first result"
    why = trial.error or "no error is shown, so it hung or was killed, or the file is cut short"
    if trial.warnings:
        why = f"{_quote_warnings(trial)}; {_ADVICE.sub('', trial.error or 'no error follows')}"
    return f"{trial.place}: {trial.program or 'the run'} stopped {when}: {why}"


def _quote_warnings(trial: Trial) -> str:
    """Quote NCCL's first warnings and its last: the cause may follow harmless ones, or lead to many."""
    lines = [
        f"{host}: NCCL WARN {text}" if host else f"NCCL WARN {text}" for text, host in trial.warnings.items()
    ]
    return "; ".join(lines[:2] + lines[2:][-1:])


def _outruns_wire(trial: Trial, line_gbytes_per_s: float) -> bool:
    """Tell whether a run's bandwidth is above the hosts' line rate only by the way that it is defined.

    Bus bandwidth counts what a flat ring would send. An algorithm that first reduces or gathers inside each
    host sends less between the two: by the factor 2(n-1)/n for n ranks.
    """
    if trial.died or trial.operation() not in _HIERARCHICAL:
        return False
    return line_gbytes_per_s < bandwidth(trial) <= line_gbytes_per_s * 2 * (1 - 1 / len(trial.hosts))


def _largest(trial: Trial) -> int:
    return max((row.size_bytes for row in trial.largest_rows()), default=0)


def _kind(trial: Trial, route: str, apart: str) -> Kind:
    gpus = tuple(sorted(Counter(trial.hosts).values()))
    operation = trial.operation()
    if operation in _POINT_TO_POINT and gpus == (1, 1):
        operation = " or ".join(_POINT_TO_POINT)
    size_bytes = min(2 ** round(math.log2(_largest(trial))), _PLATEAU_BYTES)
    return Kind(operation, gpus, len(trial.groups), size_bytes, route, apart)


def _flows(trial: Trial) -> list[tuple[str, str]]:
    a, b = dict.fromkeys(trial.hosts)
    operation = trial.operation()
    roots = {row.root for row in trial.largest_rows()}
    root = roots.pop() if len(roots) == 1 else None
    if operation not in _FROM_ROOT + _TO_ROOT or root is None or not 0 <= root < len(trial.hosts):
        return [(a, b), (b, a)]
    return [(a, b) if (trial.hosts[root] == a) == (operation in _FROM_ROOT) else (b, a)]
