"""Name faulty uplinks with real packets: 4 leaves by 4 spines, each switch with a hash seed of its own.

    python -m benchmarks.traced.lab --seeds 1 2 3

It needs root and iproute2. The switches keep Linux's limits on ICMP, and answer from the port of exit.
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.lab.fabric import Lab
from tests.measuring import command

MBIT = 20
SHAPE = {"nodes": 4, "rails": 4, "spines": 4, "mbit": MBIT, "own_seeds": True, "addresses": True}


class Case(NamedTuple):
    """A fault, and the findings that are right for it, each with its direction."""

    spoil: Callable[[Lab], object]
    findings: list[tuple[str, str | None]]
    routing: str = "l4"


CASES = {
    "healthy": Case(lambda lab: None, []),
    "80%": Case(lambda lab: lab.set_rate("leaf2", "spine1", 0.8 * MBIT), [("cable:leaf2 spine1", "both")]),
    "one way": Case(
        lambda lab: lab.set_rate("spine3", "leaf0", MBIT / 2, one_way=True), [("cable:leaf0 spine3", "rx")]
    ),
    "dead": Case(lambda lab: lab.cut("leaf1", "spine2"), [("cable:leaf1 spine2", "both")]),
    "spine": Case(
        lambda lab: [lab.set_rate(f"leaf{leaf}", "spine0", MBIT / 2) for leaf in range(4)],
        [("switch:spine0", None)],
    ),
    "l3": Case(lambda lab: lab.set_rate("leaf2", "spine1", MBIT / 2), [("cable:leaf2 spine1", "both")], "l3"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 11))
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    args = parser.parse_args()
    for seed in args.seeds:
        for name in args.case or CASES:
            case, began = CASES[name], time.monotonic()
            with Lab(**SHAPE, routing=case.routing, seed=seed) as lab:
                case.spoil(lab)
                done = lab.run(command("diagnose", "tcp", "--topology", lab.topology, "--timeout=8"), 900)
                if args.keep:
                    shutil.copytree(next(lab.folder.glob("topodiag-runs/*")), args.keep / f"{seed} {name}")
            result = json.loads(done.stdout)
            found = [(finding["id"], finding["direction"]) for finding in result["findings"]]
            unverified = result["coverage"]["not_verified"]
            right = found == case.findings and not result["incomplete"] and bool(found or not unverified)
            confirmed = sum(finding["confirmed"] for finding in result["findings"])
            print(
                f"seed {seed}, {name}: {'right' if right else 'WRONG'}, status {done.returncode}, "
                f"{confirmed} confirmed, {time.monotonic() - began:.0f} s",
                *([] if right else [found, result["incomplete"], result["notes"], done.stderr]),
                flush=True,
            )


if __name__ == "__main__":
    main()
