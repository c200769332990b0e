"""Moved."""

from topodiag.probe.hosts import WITHOUT_GPUS as WITHOUT_GPUS
from topodiag.probe.hosts import Host as Host
from topodiag.probe.hosts import T as T
from topodiag.probe.hosts import choose_transport as choose_transport
from topodiag.probe.hosts import commonest as commonest
from topodiag.probe.hosts import group_hosts as group_hosts
from topodiag.probe.hosts import name_hosts as name_hosts
