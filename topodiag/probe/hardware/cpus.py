"""Moved."""

from topodiag.probe.limits import CPUS_PER_WORKER as CPUS_PER_WORKER
from topodiag.probe.limits import CpuQuota as CpuQuota
from topodiag.probe.limits import allowed_cpus as allowed_cpus
from topodiag.probe.limits import choose_cpus as choose_cpus
from topodiag.probe.limits import read_cpu_quota as read_cpu_quota
