"""An interface's statistics, from the real kernel."""

import json
import subprocess
import sys

import pytest

from topodiag.probe.ethtool import read_statistics

AS_NOBODY = """
import json, os, socket
from topodiag.probe.ethtool import read_statistics
os.setuid(65534)
print(json.dumps([read_statistics("here"), socket.if_nametoindex("there")]))
"""


@pytest.mark.parametrize("interface", ["lo", "no-such-nic", "a-name-far-too-long-for-an-interface"])
def test_an_interface_without_statistics_has_none(interface):
    assert read_statistics(interface) == {}


@pytest.mark.untimed
@pytest.mark.usefixtures("lab")
def test_any_user_may_read_them():
    script = 'ip link add here type veth peer name there && exec "$0" -c "$1"'
    command = ["unshare", "--net", "sh", "-c", script, sys.executable, AS_NOBODY]
    statistics, peer = json.loads(
        subprocess.run(command, capture_output=True, check=True, timeout=300).stdout
    )
    assert statistics["peer_ifindex"] == peer
