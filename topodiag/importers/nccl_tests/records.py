"""Make a run of nccl-tests' runs: pairs where two hosts took part, and figures for the rest."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from topodiag.hostrange import abridge, natural_key
from topodiag.importers.host_view import find_nodes, host_view
from topodiag.importers.nccl_tests import pairs
from topodiag.importers.nccl_tests.nics import NicUse
from topodiag.importers.nccl_tests.nvlink import NvlinkUse, line_rates
from topodiag.importers.nccl_tests.paths import NVLINK, SOCKETS, path_notices
from topodiag.importers.nccl_tests.trial import Trial
from topodiag.importers.nccl_tests.versions import SlowVersion, slow_versions
from topodiag.journal.notice import Notice
from topodiag.journal.records import CollectiveRound, CollectiveRow, End, Key, Launch, Notices, Record, Run
from topodiag.topology.model import Marks, Topology
from topodiag.units import format_size, format_speed

_PAIRWISE = "to find a faulty part, give runs on two hosts at a time, or use `topodiag diagnose`"


def trials_run(
    trials: Sequence[Trial], topology: Topology | None, notices: Sequence[Notice], require_all: bool
) -> Run:
    """Return the run that the trials make together, with notices about their files."""
    speakers = (log.host for trial in trials for log in trial.nccl_logs if log.host and not trial.hosts)
    hosts = {*speakers, *(host for trial in trials for host in trial.hosts)}
    paired = [trial for trial in trials if pairs.is_pair(trial)]
    others = [trial for trial in trials if not pairs.is_pair(trial)]
    nics = NicUse(trials, topology)
    nvlink = NvlinkUse(trials, paired, topology)
    kinds, slow = _comparable(paired, nics, nvlink, (topology.marks if topology else Marks()).peer_warn)
    networked = [trial for trial in paired if nvlink.route(trial) != NVLINK]
    above_line = _above_line(networked, hosts, topology) if topology else []
    view, endpoint_of = host_view(hosts, topology, bool(above_line) or any(map(nics.off_path, paired)))
    said = [*notices, *_remarks(kinds), *(notice for trial in others for notice in _unjudged(trial))]
    said += [*above_line, *nics.notices(), *(notice for version in slow for notice in version.notices())]
    said += [*nvlink.notices(), *_warnings(trials)]
    said += _wrong_results(trials, view, endpoint_of)
    said += path_notices(trials, view, endpoint_of, topology)
    if topology and view is not topology:
        said += _merged_rails(trials, topology, view, endpoint_of, require_all)
    versions = sorted({version for trial in trials for version in trial.nccl_versions})
    if len(versions) > 1 and not slow:
        said.append(Notice("note", "versions", "", f"the runs mix NCCL {' and '.join(versions)}"))
    records: list[Record] = [
        Launch(
            0.0,
            "analyze",
            "nccl-tests",
            tuple(sorted(set(endpoint_of.values()))),
            rails_chosen=view is topology,
            # With several GPUs a host, bus bandwidth mixes NVLink with the NICs, each program in its own way.
            held_to_line_rate=all(
                kind.gpus == (1, 1) and kind.route != SOCKETS and not kind.apart for kind in kinds if kind
            ),
            versions={"nccl": ", ".join(versions)} if versions else {},
        ),
        Notices(0.0, tuple(dict.fromkeys(said))),
    ]
    for step, like in enumerate(kinds.values()):
        records += pairs.pair_rounds(step, like, endpoint_of, nvlink.profile)
    # A lone pair has nothing to be compared with, so its figures are what there is to show.
    shown = trials if len({frozenset(trial.hosts) for trial in trials}) == 1 else others
    for number, trial in enumerate(trial for trial in shown if trial.hosts and trial.largest_rows()):
        records.append(CollectiveRound(Key(step=len(kinds), round=number), 0.0, _figures(trial, endpoint_of)))
    records.append(End(0.0))
    return Run(view, lambda: records)


def _comparable(
    trials: Sequence[Trial], nics: NicUse, nvlink: NvlinkUse, share: float
) -> tuple[dict[pairs.Kind | None, list[Trial]], list[SlowVersion]]:
    """Group like runs, and keep apart those whose logs show another NIC, or a version that is always slow."""
    apart = {id(trial): "on other NICs than the topology's" for trial in trials if nics.off_path(trial)}

    def kinds() -> dict[pairs.Kind | None, list[Trial]]:
        return pairs.sort_by_kind(trials, nvlink.route, lambda trial: apart.get(id(trial), ""))

    for like in kinds().values():
        apart |= {id(trial): "on other NICs than most" for trial in nics.slow_on_unusual_nics(like, share)}
    slow = [version for like in kinds().values() for version in slow_versions(like, share)]
    apart |= {id(trial): f"with NCCL {version.version}" for version in slow for trial in version.trials}
    return kinds(), slow


def _above_line(trials: Sequence[Trial], hosts: Collection[str], topology: Topology) -> list[Notice]:
    """Explain a figure above the line rate, where the definition of bus bandwidth does."""
    nodes, line_of = find_nodes(hosts, topology), line_rates(topology)
    for trial in trials:
        if pairs.outruns_wire(trial, line := min(line_of[nodes[host]] for host in trial.hosts)):
            message = (
                f"{trial.place}: {format_speed(pairs.bandwidth(trial))} is above the hosts' line rate of "
                f"{format_speed(line)}. That is no error: {trial.operation()}'s busbw over several GPUs "
                "a host can exceed the wire, since it counts bytes that stay inside each host"
            )
            return [Notice("note", "busbw", "", message, "to measure the link, run sendrecv_perf with -g 1")]
    return []


def _warnings(trials: Sequence[Trial]) -> Iterator[Notice]:
    """Quote NCCL's warnings in runs that did not die, each set once."""
    warned = {tuple(trial.warnings): trial for trial in reversed(trials) if trial.warnings and not trial.died}
    for trial in warned.values():
        yield Notice("note", "nccl-warn", "", f"{trial.place}: {pairs.quote_warnings(trial)}")


def _figures(trial: Trial, endpoint_of: Mapping[str, int]) -> tuple[CollectiveRow, ...]:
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


def _remarks(kinds: Mapping[pairs.Kind | None, Sequence[Trial]]) -> Iterator[Notice]:
    """Say where pairs could not be compared with the rest."""
    kinds = {kind: like for kind, like in kinds.items() if kind}
    if len(kinds) < 2:
        return
    counts = ", ".join(f"{len(like)} of {kind}" for kind, like in list(kinds.items())[:6])
    yield Notice("note", "unlike runs", "", f"only like runs are compared with each other: {counts}")
    networked = {kind: like for kind, like in kinds.items() if kind and kind.route != NVLINK}
    met = {kind: {frozenset(trial.hosts) for trial in like} for kind, like in networked.items()}
    compared = {pair for its in met.values() if len(its) > 1 for pair in its}
    for kind, its in met.items():
        if compared and not its <= compared:
            message = f"{kinds[kind][0].place}: no other pair ran {kind}, so this one was not compared"
            yield Notice("incomplete", "unlike runs", "", message, "run every pair with the same flags")


def _unjudged(trial: Trial) -> Iterator[Notice]:
    """Say why a run gave no pair."""
    n_hosts = len(set(trial.hosts))
    if trial.died:
        yield Notice("incomplete", "died", "", pairs.how_it_died(trial), _PAIRWISE if n_hosts > 2 else "")
    elif not trial.rows and not trial.finished:
        return  # NCCL's log alone
    elif not trial.hosts or not trial.finished:
        lacks = "its end" if trial.hosts else "its list of devices"
        message = f"{trial.place}: the log is cut short: it lacks {lacks}, so the run was not judged"
        yield Notice("incomplete", "cut short", "", message, "give the whole output, or run it again")
    elif n_hosts == 2 or not trial.largest_rows():
        least = format_size(pairs.SMALLEST_JUDGED_BYTES)
        message = f"{trial.place}: no message reached {least}, so the run says nothing of bandwidth"
        yield Notice("incomplete", "small messages", "", message, "run it again with -e 1G")
    elif n_hosts == 1:
        message = "a run on one host gives figures, and they were not judged"
        yield Notice("note", "collective", "", message)
    else:
        message = "a collective over more than two hosts gives figures, and they were not judged"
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
