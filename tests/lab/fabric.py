"""A real, rate-limited fabric made of network namespaces. No route leads out of it.

    with Lab(nodes=4, rails=2) as lab:
        lab.set_rate("node1/rail1", "leaf1", 50)
        done = lab.run([*TOPODIAG, "bisection", "--topology", lab.topology, "--transport", "tcp"])

Cables' ends are named as in the topology: `node1/rail0`, `leaf0`, `spine1`.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.lab import wiring
from tests.launching import Job, find_launcher

_SCRIPTS = Path(__file__).with_name("scripts")


def why_no_lab():
    """Say what this machine lacks to build a fabric; None if nothing."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    if missing := [tool for tool in ("ip", "tc", "sysctl", "unshare", "hostname") if not shutil.which(tool)]:
        return f"not on PATH: {', '.join(missing)}"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        return "root may not make namespaces here"
    return None


def _call(*argv, stdin=None):
    done = subprocess.run(argv, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(argv)}: {done.stderr.strip()}")
    return done.stdout


class Lab:
    """A fabric that exists inside a `with` block. Its keywords are those of `wiring.Shape`."""

    def __init__(self, **shape):
        self.shape = wiring.Shape(**shape)
        self._ports, self._mbit, self._cut = {}, {}, set()
        for a, b, mbit in self.shape.cables():
            for near, far in ((a, b), (b, a)):
                self._ports[near.label, far.label] = near
                self._mbit[near.label, far.label] = mbit

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="lab-"))
        self.topology = self.folder / "lab.yaml"
        self._prefix = f"{self.folder.name}-"
        with ExitStack() as stack:
            # It acts when its input closes, so the fabric goes even if this process is killed.
            janitor = ["sh", _SCRIPTS / "janitor", self.folder, *map(self._full, self.shape.namespaces())]
            stack.enter_context(subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True))
            self._build()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _full(self, namespace):
        return self._prefix + namespace

    def _batch(self, tool, namespace, lines):
        _call(tool, "-n", self._full(namespace), "-batch", "-", stdin="".join(f"{line}\n" for line in lines))

    def _build(self):
        self.topology.write_text(self.shape.topology_yaml())
        for namespace in self.shape.namespaces():
            full = self._full(namespace)
            _call("ip", "netns", "add", full)
            # -e passes over keys that this kernel lacks, such as the hash seed before Linux 6.11.
            _call("ip", "netns", "exec", full, "sysctl", "-eqw", *self.shape.settings(namespace))
            Path("/etc/netns", full).mkdir(parents=True)
            Path("/etc/netns", full, "hosts").write_text(self.shape.etc_hosts())
        self._batch("ip", wiring.HEAD, wiring.veth_lines(self.shape, self._prefix))
        for namespace, lines in wiring.ip_lines(self.shape).items():
            self._batch("ip", namespace, lines)
        for way, port in self._ports.items():
            self._batch("tc", port.namespace, wiring.shaper_lines(port.device, self._mbit[way]))

    def _ways(self, a, b, one_way):
        return [(way, self._ports[way]) for way in ([(a, b)] if one_way else [(a, b), (b, a)])]

    def set_rate(self, a, b, mbit, one_way=False):
        """Change a cable's rate; with `one_way`, only from `a` to `b`."""
        for way, port in self._ways(a, b, one_way):
            self._mbit[way] = mbit
            if way not in self._cut:
                self._batch("tc", port.namespace, [wiring.rate_line(port.device, mbit)])

    def cut(self, a, b, one_way=False):
        """Make a cable lose every packet in silence: its link and its routes stay up."""
        for way, port in self._ways(a, b, one_way):
            if way not in self._cut:
                self._batch("tc", port.namespace, [wiring.cut_line(port.device)])
                self._cut.add(way)

    def heal(self, a, b):
        """Undo a cut. The cable has the rate last set."""
        for way, port in self._ways(a, b, one_way=False):
            if way in self._cut:
                self._batch("tc", port.namespace, wiring.shaper_lines(port.device, self._mbit[way]))
                self._cut.remove(way)
        for _, port in self._ways(a, b, one_way=False):
            # An ARP request that was lost in the cut would go on to fail the next connection.
            self._batch("ip", port.namespace, [f"neigh flush dev {port.device}"])

    def drop_carrier(self, a, b, seconds):
        """Take a cable's link down for a moment, as `a` sees it: `b` shuts its port."""
        port = self._ports[b, a]
        self._batch("ip", port.namespace, [f"link set {port.device} down"])
        time.sleep(seconds)
        self._batch("ip", port.namespace, [f"link set {port.device} up"])

    def switch_counters(self):
        """Return a counter CSV of the bytes that the switches have sent. Ports go by their far ends."""
        rows = (
            f"{time.time():.0f},{a},{b},tx_bytes,{n}" for (a, b), n in self.counters().items() if "/" not in a
        )
        return "\n".join(["time,device,port,counter,value", *rows, ""])

    def next_hop(self, switch, endpoint):
        """Ask a switch's kernel where it sends an endpoint's packets; return that neighbour's name."""
        (route,) = json.loads(
            _call("ip", "-n", self._full(switch), "-j", "route", "get", self.address(endpoint))
        )
        return next(
            far for (near, far), port in self._ports.items() if (near, port.device) == (switch, route["dev"])
        )

    def counters(self):
        """Return the bytes sent so far over each cable, by `(from, to)`."""
        sent = {
            (namespace, device["ifname"]): device["stats64"]["tx"]["bytes"]
            for namespace in self.shape.namespaces()
            for device in json.loads(_call("ip", "-n", self._full(namespace), "-s", "-j", "link"))
        }
        return {way: sent[port.namespace, port.device] for way, port in self._ports.items()}

    def address(self, name):
        """Return the address of an endpoint, or a host's on the management network."""
        nics = {a.label: a.address for a, _, _ in self.shape.cables() if "/" in a.label}
        return (nics | self.shape.hosts())[name]

    def inside(self, host, args):
        """Return the command line that runs `args` on one host, with no launcher."""
        return ["sh", str(_SCRIPTS / "enter"), self._prefix, host, *map(str, args)]

    def start(self, args, nodes=None, env=None, cwd=None, mpi=None, mpi_over="mgmt0"):
        """Start a rank of a command for each NIC, by node and then rail, and return the `Job`.

        `nodes` are numbers, by default all. `mpi` is `mpich` or `openmpi`, by default mpi4py's choice.
        `mpi_over` is the interface for MPI's own messages.
        """
        launcher, shape = find_launcher(mpi), self.shape
        nodes = range(shape.nodes) if nodes is None else nodes
        seats = [shape.host(node, rail) for node in nodes for rail in range(shape.rails)]
        hosts = ",".join(f"{host}:{seats.count(host)}" for host in dict.fromkeys(seats))
        flags, variables = _remote_launch(launcher, hosts, self._ssh(), mpi_over)
        as_node = ["sh", _SCRIPTS / "as-node"] if shape.namespace_per_nic else []
        launch = self.inside(wiring.HEAD, [*launcher.command(len(seats)), *flags, *as_node])
        job = Job(launch, args, launcher.env | variables | (env or {}), cwd or self.folder)
        return self._stack.enter_context(job)

    def run(self, args, timeout=180, **options):
        """Run a command as `start` does, and return its `CompletedProcess`."""
        return self.start(args, **options).finish(timeout)

    def _ssh(self):
        """Return a stand-in for ssh. Launchers want one executable, so it is written with its arguments."""
        path = self.folder / "remote"
        if not path.exists():
            path.write_text(f'#!/bin/sh\nexec sh "{_SCRIPTS / "ssh"}" {self._prefix} "$@"\n')
            path.chmod(0o755)
        return path


def _remote_launch(launcher, hosts, ssh, interface):
    """Return the flags and variables that start ranks on `hosts` and hold MPI to one interface."""
    if launcher.flavour == "mpich":
        flags = ["-launcher", "ssh", "-launcher-exec", ssh, "-iface", "mgmt0", "-hosts", hosts]
        # The hosts share a kernel, so UCX would find shared memory between them.
        return flags, {
            "FI_PROVIDER": "tcp",
            "FI_TCP_IFACE": interface,
            "UCX_TLS": "tcp,self",
            "UCX_NET_DEVICES": interface,
        }
    mca, shell = ("--prtemca", "ssh") if launcher.major >= 5 else ("--mca", "rsh")
    flags = ["--host", hosts, mca, f"plm_{shell}_agent", ssh, mca, f"plm_{shell}_no_tree_spawn", "1"]
    flags += [mca, "oob_tcp_if_include", "mgmt0"]
    # Container images bring defaults of their own, such as no remote launch at all. None applies here.
    inherited = [name for name in os.environ if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))]
    return [*flags, mca, "plm", shell], dict.fromkeys(inherited) | {
        "OMPI_MCA_mca_base_param_files": os.devnull,
        "OMPI_MCA_coll": "^hcoll,ucc",
        "OMPI_MCA_osc": "^ucx",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "tcp,self",
        "OMPI_MCA_btl_tcp_if_include": interface,
        "OMPI_MCA_mpi_yield_when_idle": "1",
        # Version 4.1 compresses host names wrongly when they hold two numbers, and its daemons
        # race for one shared-memory address when they run on the same machine.
        "OMPI_MCA_regx": "naive",
        "OMPI_MCA_rtc": "^hwloc",
    }
