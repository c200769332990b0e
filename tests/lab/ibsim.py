"""An InfiniBand subnet on ibsim, routed by real OpenSM and read by the real tools. No hardware is touched.

    with Subnet(two_tiers()) as subnet:
        subnet.route("ftree")
        wiring, tables = subnet.save("ibnetdiscover"), subnet.save("dump_fts")
        subnet.set_counter("leaf0", 5, "PortCounters.SymbolErrorCounter", 1200)

A subnet is a list of cables. A name with a space, such as `gpu001 mlx5_0`, is an adapter. Each device's
ports are numbered from 1 in the order of its cables.
"""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from pathlib import Path

ENGINES = ("ftree", "updn", "minhop")
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin"
_TOOLS = ("ibsim", "opensm", "ibnetdiscover", "dump_fts", "stdbuf")
_DEADLINE_S = 120


def _preload():
    """Return the library that sends a tool's management packets to ibsim."""
    return next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"), None)


def why_no_ibsim():
    """Say what this machine lacks to simulate a subnet; None if nothing."""
    if _preload() and all(shutil.which(tool, path=_PATH) for tool in _TOOLS):
        return None
    return "install ibsim-utils, opensm and infiniband-diags"


def _hosts(leaves, hosts, rails):
    """Cable `hosts` adapters to each leaf. Neighbouring leaves serve the rails of the same nodes."""
    return [
        (f"gpu{number // rails * hosts + host + 1:03d} mlx5_{number % rails}", leaf)
        for number, leaf in enumerate(leaves)
        for host in range(hosts)
    ]


def two_tiers(leaves=4, hosts=4, spines=2, parallel=2, rails=2):
    """Return a fat tree with `hosts` adapters under each leaf, and `parallel` cables to each spine."""
    names = [f"leaf{number}" for number in range(leaves)]
    uplinks = [(leaf, f"spine{spine}") for leaf, spine, _ in product(names, range(spines), range(parallel))]
    return _hosts(names, hosts, rails) + uplinks


def three_tiers(pods=3, leaves=2, hosts=4, spines=2, parallel=2, cores=2, rails=2):
    """Return a non-blocking fat tree. `leaves` and `spines` are those of a pod, `cores` of a spine."""
    names = [f"leaf{number}" for number in range(pods * leaves)]
    cables = _hosts(names, hosts, rails)
    for (number, leaf), spine in product(enumerate(names), range(spines)):
        cables += [(leaf, f"spine{number // leaves * spines + spine}")] * parallel
    for spine, core in product(range(pods * spines), range(cores)):
        cables += [(f"spine{spine}", f"core{spine % spines * cores + core}")] * (leaves * parallel // cores)
    return cables


class Subnet:
    """A subnet that exists inside a `with` block. A process with `env` in its environment sees only it."""

    def __init__(self, cables):
        self.peers = defaultdict(list)
        """By device, the device and port at the far end of its ports 1, 2, ..."""
        for a, b in cables:
            a_port, b_port = len(self.peers[a]) + 1, len(self.peers[b]) + 1
            self.peers[a].append((b, b_port))
            self.peers[b].append((a, a_port))
        self.guids = {name: 0xA088C20300000000 + 16 * i for i, name in enumerate(self.peers, 1)}

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ibsim-")))
            (self.folder / "net").write_text("".join(map(self._record, self._switches_first())))
            own = {"PATH": _PATH, "IBSIM_SOCKNAME": f"{self.folder.name}-{os.getpid()}"}
            self.env = own | {"LD_PRELOAD": str(_preload())}
            self._log = self.folder / "ibsim.log"
            log = stack.enter_context(self._log.open("w"))
            self._process = subprocess.Popen(
                ["stdbuf", "-o0", "ibsim", "-s", "net"],
                cwd=self.folder,
                env=os.environ | own,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
            )
            stack.enter_context(self._process)
            stack.callback(self._process.kill)
            self._wait_for_prompt(0)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _switches_first(self):
        """The tools attach to the first device, which must be a switch for OpenSM to reach the rest."""
        return sorted(self.peers, key=lambda name: " " in name)

    def _id(self, name):
        return f'"{"H" if " " in name else "S"}-{self.guids[name]:016x}"'

    def _record(self, name):
        adapter, guid = " " in name, self.guids[name]
        kind, description = ("Ca", name) if adapter else ("Switch", f"MF0;{name}:MQM8700/U1")
        head = f"\nvendid=0x2c9\nsysimgguid={guid:#x}\n{kind.lower()}guid={guid:#x}\n"
        head += f'{kind}\t{len(self.peers[name])} {self._id(name)}\t\t# "{description}"\n'
        return head + "".join(
            f'[{port}]\t{self._id(far)}[{far_port}]\t\t# {"lid 0 lmc 0 " * adapter}"{far}" lid 0 4xHDR\n'
            for port, (far, far_port) in enumerate(self.peers[name], 1)
        )

    def _prompts(self):
        return self._log.read_text().count("sim> ")

    def _wait_for_prompt(self, seen):
        deadline = time.monotonic() + _DEADLINE_S
        while self._prompts() <= seen:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"ibsim does not answer: {self._log.read_text()[-2000:]}")
            time.sleep(0.01)

    def console(self, line):
        """Type a command at ibsim's console, and wait until it is done."""
        seen = self._prompts()
        print(line, file=self._process.stdin, flush=True)
        self._wait_for_prompt(seen)

    def set_counter(self, device, port, counter, value):
        """Set a counter such as `PortCounters.LinkDownedCounter` or `PortCountersExtended.PortXmitData`."""
        self.console(f"PerformanceSet {self._id(device)}[{port}] {counter}={value}")

    def unlink(self, device, port):
        """Pull a cable. The tables stay as they are until the next `route`."""
        self.console(f"Unlink {self._id(device)}[{port}]")

    def run(self, *argv):
        """Return what a tool prints. `ibqueryerrors` needs `--skip-sl`, since OpenSM does not stay up."""
        folders = dict.fromkeys(("OSM_TMP_DIR", "OSM_CACHE_DIR"), str(self.folder))
        done = subprocess.run(
            list(map(str, argv)),
            cwd=self.folder,
            env=os.environ | self.env | folders,
            capture_output=True,
            text=True,
            timeout=_DEADLINE_S,
        )
        if done.returncode and not done.stdout:  # ibqueryerrors exits with 1 when it finds errors
            raise RuntimeError(f"{argv[0]}: {done.stderr}")
        return done.stdout

    def save(self, *argv):
        """Put what a tool prints in a new file, and return its path."""
        with tempfile.NamedTemporaryFile("w", prefix=f"{argv[0]}-", dir=self.folder, delete=False) as file:
            file.write(self.run(*argv))
        return Path(file.name)

    def route(self, engine):
        """Have OpenSM sweep once. It leaves `opensm-lfts.dump` and `opensm.fdbs` in `folder`."""
        top = [name for name in self.peers if name.startswith("core")]
        top = top or [name for name in self.peers if name.startswith("spine")]
        (self.folder / "roots").write_text("".join(f"{self.guids[name]:#x}\n" for name in top))
        log = self.folder / "opensm.log"
        log.unlink(missing_ok=True)
        roots = [] if engine == "minhop" else ["--root_guid_file", "roots"]
        dumps = ["-D", "0x43", "--dump_files_dir", self.folder]
        self.run("opensm", "--once", "--routing_engine", engine, "--log_file", log, *dumps, *roots)
        if f"{engine} tables configured on all switches" not in log.read_text():
            raise RuntimeError(f"OpenSM did not route with {engine}: {log.read_text()[-2000:]}")

    def lids(self):
        """Return each device's LID, by name."""
        found = re.findall(r'# .*"(?:MF0;)?([^":]+)[^"]*" lid (\d+)', self.run("ibnetdiscover"))
        return {name: int(lid) for name, lid in found}
