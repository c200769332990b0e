"""An emulated machine with Debian's own kernel, and so with Soft-RoCE. It needs neither root nor KVM.

The guest sees this machine's files but cannot change them, and has no network device. Its clock counts
instructions and skips idle time, so what it measures does not depend on the load on this machine.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.launching import CHECKOUT

SHARED = Path("/run/shared")
"""Where the guest has the one folder that it can write to."""

_QEMU = "qemu-system-x86_64"
_CACHE = CHECKOUT / "build/soft-roce"
_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "crc32_generic", "ib_uverbs", "rdma_rxe", "veth", "ifb")
_MODULES += ("sch_tbf", "sch_prio", "sch_ingress", "cls_u32", "cls_matchall", "act_mirred", "act_gact")
_NS_PER_INSTRUCTION_LOG2 = 2

_INIT = f"""#!/bin/busybox sh
set -e
/bin/busybox mount -t proc proc /proc
modprobe -a {" ".join(_MODULES)}
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose host /host
for each in proc:proc sysfs:sys devtmpfs:dev tmpfs:run; do mount -t ${{each%:*}} none /host/${{each#*:}}; done
mkdir /host{SHARED} /host/run/tmp
mount -t 9p -o $options shared /host{SHARED}
ulimit -l unlimited
chroot /host /bin/sh {SHARED}/command >/host{SHARED}/output 2>&1 && touch /host{SHARED}/succeeded
reboot -f
"""


def why_no_machine():
    """Say what this machine lacks to run the guest; None if nothing."""
    if platform.machine() != "x86_64":
        return "the guest runs this machine's programs, and is an x86-64"
    tools = (_QEMU, "apt-get", "ib_write_bw", "ip", "tc", "rdma")
    if missing := [tool for tool in tools if not shutil.which(tool, path=_path())]:
        return f"not on PATH: {', '.join(missing)}"
    return None


def _path():
    return f"{os.environ['PATH']}:/usr/sbin:/sbin"


def _shell(line, folder):
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", line], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{line}: {done.stderr.strip()}")
    return done.stdout


def _fetch_kernel():
    """Unpack the kernel, the modules that we need and busybox into the cache. Nothing is installed."""
    _CACHE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_CACHE.parent) as scratch:
        scratch = Path(scratch)
        image = re.search(r"linux-image-\d\S+", _shell("apt-cache depends linux-image-amd64", scratch))[0]
        _shell(f"apt-get -qq -o Acquire::Retries=3 download {image} busybox-static", scratch)
        _shell("for package in *.deb; do dpkg-deb -x $package all; done", scratch)
        busybox, (modules,) = next(scratch.glob("all/**/bin/busybox")), scratch.glob("all/**/lib/modules/*")
        _shell(f"{busybox} depmod -b {modules.parents[2]} {modules.name}", scratch)
        needs = dict(line.split(":") for line in (modules / "modules.dep").read_text().splitlines())
        wanted = [file for file in needs if Path(file).name.partition(".")[0] in _MODULES]
        root = scratch / "kept/root"
        for file in {"modules.dep", *wanted, *(other for own in wanted for other in needs[own].split())}:
            copy = root / "lib/modules" / modules.name / file
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(modules / file, copy)
        for name in ("bin", "proc", "host"):
            (root / name).mkdir()
        shutil.copy(busybox, root / "bin")
        shutil.copy(next(scratch.glob("all/boot/vmlinuz-*")), root.with_name("vmlinuz"))
        root.parent.rename(_CACHE)


def run_in_guest(args, folder, timeout_s):
    """Boot, run a command as root, and return its output. The guest has `folder` at SHARED."""
    if not _CACHE.exists():
        _fetch_kernel()
    root = shutil.copytree(_CACHE / "root", folder / "root")
    (root / "init").write_text(_INIT)
    (root / "init").chmod(0o755)
    _shell("find . | bin/busybox cpio -o -H newc > ../initrd", root)
    variables = {"PATH": _path(), "PYTHONPATH": CHECKOUT, "TMPDIR": "/run/tmp", "OPENBLAS_NUM_THREADS": 1}
    line = ["env", *(f"{name}={value}" for name, value in variables.items()), *map(str, args)]
    (folder / "command").write_text(f"cd /run/tmp && exec {shlex.join(line)}\n")
    share = "security_model=none,multidevs=remap"
    qemu = [
        *(_QEMU, "-accel", "tcg", "-cpu", "Nehalem", "-m", "2G", "-nodefaults", "-display", "none"),
        *("-icount", f"shift={_NS_PER_INSTRUCTION_LOG2},sleep=off", "-no-reboot", "-serial", "stdio"),
        *("-virtfs", f"local,path=/,mount_tag=host,readonly=on,{share}"),
        *("-virtfs", f"local,path={folder},mount_tag=shared,{share}"),
        *("-kernel", _CACHE / "vmlinuz", "-initrd", folder / "initrd"),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check"),
    ]
    console = subprocess.run(
        qemu, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout_s
    )
    output = (folder / "output").read_text() if (folder / "output").exists() else ""
    assert (folder / "succeeded").exists(), (
        f"{output}\nThe console:\n{console.stdout[-3000:]}{console.stderr}"
    )
    return output
