"""Write output in the formats of nccl-tests and NCCL, with values of the caller's choosing."""

import json
from itertools import combinations

GIB = 2**30
SIZES = (2**10, 2**24, GIB)


def _values(size, gbytes_per_s, n_ranks, program):
    """Return time, algbw and busbw, with 20 µs of latency."""
    share = (n_ranks - 1) / n_ranks
    factor = {"all_reduce": 2 * share, "all_gather": share, "alltoall": share}.get(program, 1)
    time_us = size * factor / gbytes_per_s / 1000 + 20
    return time_us, size / time_us / 1000, size / time_us / 1000 * factor


def _row(size, n_ranks, program):
    shared = program in ("all_gather", "alltoall")
    return size, size // 4 // (n_ranks if shared else 1), "float", "none" if shared else "sum", -1


def text_log(hosts, gbytes_per_s, program="sendrecv", gpus=1, sizes=SIZES, style="new", wrong=0, nccl=()):
    """Return a whole run. `old` is the layout before 2022, `per-iter` that of the flags -I and -S."""
    ranks = [host for host in hosts for _ in range(gpus)]
    old, extra = style == "old", style == "per-iter"
    lines = [] if old else [
        "# nccl-tests version 2.17.8 nccl-headers=22809 nccl-library=22809",
        f"# Collective test starting: {program}_perf",
    ]  # fmt: skip
    lines += [f"# nThread 1 nGpus 1 minBytes {sizes[0]} maxBytes {sizes[-1]} step: 2(factor) iters: 20"]
    lines += ["#", "# Using devices"]
    group = "" if old else "Group  0 "
    lines += [
        f"#  Rank {rank:2} {group}Pid {100 + rank:6} on {host:>10} device  0 [0000:1b:00] NVIDIA H100"
        for rank, host in enumerate(ranks)
    ]
    names = f"time algbw busbw {'error' if old else '#wrong'}{' i_min i_max i_p99 i_cv%' * extra}"
    lines += [
        *nccl,
        f"#  size  count  type  redop {'' if old else 'root'} {names} {names} {'timestamp' * extra}",
    ]
    lines += ["#  (B)  (elements)  (us)  (GB/s)  (GB/s)  (us)  (GB/s)  (GB/s)"]
    for size in sizes:
        *start, root = _row(size, len(ranks), program)
        line = "{:12}  {:12}  {:>8}  {:>6}".format(*start) + ("" if old else f"  {root:6}")
        unchecked = program in ("sendrecv", "alltoall")
        for check in ("2e-07",) * 2 if old else (wrong, "N/A" if unchecked else 0):
            line += "  {:7.1f}  {:6.2f}  {:6.2f}".format(*_values(size, gbytes_per_s, len(ranks), program))
            line += f"  {check:>6}" + "    11.10    12.20    12.10     1.50" * extra
        lines.append(line + "  2025-03-01 10:20:30" * extra)
    lines += [f"# Out of bounds values : {int(wrong > 0)} {'FAILED' if wrong else 'OK'}"]
    return "\n".join([*lines, "# Avg bus bandwidth    : 1.234", "#", ""])


def json_log(hosts, gbytes_per_s, program="sendrecv", sizes=SIZES):
    """Return what `-J` writes."""
    results = []
    for size in sizes:
        values = _values(size, gbytes_per_s, len(hosts), program)
        timing = dict(zip(("time", "alg_bw", "bus_bw"), values, strict=True))
        row = dict(zip(("size", "count", "type", "redop"), _row(size, len(hosts), program), strict=False))
        row |= {
            "root": "    -1",
            "out_of_place": timing | {"nwrong": 0.0},
            "in_place": timing | {"nwrong": None},
        }
        results.append(row)
    devices = [{"rank": i, "group": 0, "pid": 100 + i, "hostname": host} for i, host in enumerate(hosts)]
    report = {
        "version": 1,
        "args": [f"./build/{program}_perf", "-J", "out.json"],
        "env": ["TOKEN=not-for-reports"],
        "nccl_version": 22809,
        "config": {"nthreads": 1, "ngpus": 1, "devices": devices},
        "results": results,
        "out_of_bounds": {"count": 0, "okay": True},
        "errors": [""],
    }
    return json.dumps(report, separators=(",", ":"))


def nccl_lines(hosts, via="NET/IB/0/GDRDMA", send_via=None):
    """Return NCCL's lines for a ring with one rank on each host."""
    lines = []
    for rank, host in enumerate(hosts):
        after, before = (rank + 1) % len(hosts), (rank - 1) % len(hosts)
        lines += [
            f"{host}:{100 + rank}:{200 + rank} [0] NCCL INFO {message}"
            for message in (
                "NET/Socket : Using [0]eth0:192.0.2.1<0>"
                if "Socket" in via
                else "NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eth0:192.0.2.1<0>",
                f"Using network {via.split('/')[1]}",
                f"Channel 00/1 : {before}[0] -> {rank}[0] [receive] via {via}",
                f"Channel 00/1 : {rank}[0] -> {after}[0] [send] via {send_via or via}",
            )
        ]
    return lines


def write_pairwise(folder, n_hosts, log=text_log):
    """Write a file for each pair of gpu1, gpu2, ..., from `log(hosts, gbytes_per_s)`."""
    for pair in combinations([f"gpu{i + 1}" for i in range(n_hosts)], 2):
        (folder / f"{pair[0]}_{pair[1]}.log").write_text(log(pair, 48))
    return folder


def measurement_csv(n_nodes, rates=None, rounds=3):
    """Return one-way rounds round a ring of nodes with two rails. `rates` limits what an endpoint sends."""
    rows = ["round,src,dst,GB/s"]
    for number in range(rounds):
        for node in range(n_nodes):
            for rail in ("mlx5_0", "mlx5_1"):
                src, dst = f"gpu{node + 1}/{rail}", f"gpu{(node + number + 1) % n_nodes + 1}/{rail}"
                rows.append(f"{number},{src},{dst},{(rates or {}).get(src, 48 + node % 5 / 10)}")
    return "\n".join([*rows, ""])


def perftest_log(client, server, gbytes_per_s, nics=(0, 0), verb="Write", side="client", **options):
    """Return one side's output for hosts like gpu3. Options: unit, both_ways, roce, rdma_cm, sizes, error."""
    unit, both_ways = options.get("unit", "Gb"), options.get("both_ways", False)
    lids = [16 * int(host[3:]) + nic for host, nic in zip((client, server), nics, strict=True)]
    near, far = (0, 1) if side == "client" else (1, 0)
    rule = "-" * 87
    lines = ["* Waiting for client to connect... *"] * (side == "server")
    lines += [rule, f"                    RDMA_{verb} {'Bidirectional ' * both_ways}BW Test"]
    lines += [f" Dual-port       : OFF\t\tDevice         : mlx5_{nics[near]}"]
    lines += [" Number of qps   : 1\t\tTransport type : IB", " Connection type : RC\t\tUsing SRQ      : OFF"]
    lines += [" TX depth        : 128"] * (side == "client" or both_ways) + [rule]
    if options.get("rdma_cm") and side == "server":
        lines += [
            " Waiting for client rdma_cm QP to connect",
            " Please run the same command with the IP",
            rule,
        ]
    for word, i in ("local", near), ("remote", far):
        lid = "0000" if options.get("roce") else f"{lids[i]:#04x}"
        lines.append(f" {word} address: LID {lid} QPN 0x00{lids[1 - i]:02x} PSN 0x{i}a{lids[i]:04x} RKey 0x1")
        lines += [f" GID: {'00:' * 10}255:255:192:00:02:{lids[i]}"] * options.get("roce", False)
    lines += [
        rule,
        f" #bytes     #iterations    BW peak[{unit}/sec]    BW average[{unit}/sec]   MsgRate[Mpps]",
    ]
    value = gbytes_per_s * (1 + both_ways) * (8 if unit == "Gb" else 1e9 / 2**20)
    if "error" in options:
        return "\n".join([*lines, " Completion with error at client", f" {options['error']}", ""])
    for size in options.get("sizes", (65536,)):
        lines.append(f" {size:<10} 5000             0.00    {value * min(size / 65536, 1):<7.2f}\t\t   0.733")
    return "\n".join([*lines, rule, ""])
