"""Run several jobs, one after another, on a Soft-RoCE fabric in one boot of the machine.

    folders = run_cases(Fabric(nodes=2, rails=1, spines=0, mbit=20), {"healthy": Case("diagnose")}, tmp_path)

It shows the kernel's verbs: connections, errors, locked memory, GIDs, MTUs and flow labels. It cannot show
real speeds, flow control, PCIe, NUMA, InfiniBand or a vendor's driver.
"""

import compileall
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.lab.soft_roce.machine import SHARED, run_in_guest
from tests.lab.soft_roce.wiring import device_of
from tests.launching import CHECKOUT


@dataclass(frozen=True)
class Case:
    """A command with a rank for each NIC of the first nodes and rails, between two scripts."""

    command: str = ""
    nodes: int = 2
    rails: int = 1
    before: str = ""
    after: str = ""
    variables: dict[str, dict[str, str]] = field(default_factory=dict)
    """By host, as is `memlock`, in bytes."""
    memlock: dict[str, int] = field(default_factory=dict)


def run_cases(fabric, cases, folder, timeout_s=1500):
    """Return each case's folder. A job leaves `status`, its JSON as `out`, and its run folder as `run`."""
    described = {
        name: vars(case)
        | {
            "args": case.command and f"{case.command} --json --topology topology.yaml --out run".split(),
            "hosts": [f"node{node}" for node in range(case.nodes) for _ in range(case.rails)],
            "devices": {
                f"node{node}": [device_of(f"node{node}/rail{rail}") for rail in range(fabric.rails)]
                for node in range(case.nodes)
            },
            "topology": fabric.topology(case.nodes, case.rails),
        }
        for name, case in {"build": Case(before=fabric.build()), **cases}.items()
    }
    (folder / "cases.json").write_text(json.dumps(described))
    compileall.compile_dir(CHECKOUT / "topodiag", quiet=1)  # the guest would take minutes over it
    print(run_in_guest([sys.executable, Path(__file__).with_name("guest.py"), SHARED], folder, timeout_s))
    return {name: folder / name for name in cases}
