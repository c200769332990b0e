"""Every class that an order or a reply may hold. Under torchrun, no other can be sent or built."""

from topodiag.control.torch_store import Codec
from topodiag.journal.notice import Notice
from topodiag.probe.binding import Binding
from topodiag.probe.gpus import Gpu, Gpus
from topodiag.probe.inventory import Inventory
from topodiag.probe.limits import CpuQuota
from topodiag.probe.nccl.view import Device, NcclView
from topodiag.probe.nics import Bond, Nic
from topodiag.probe.sysfs import Link, Pci
from topodiag.runner.messages import Failure, Order, Reply
from topodiag.runner.rank.path_evidence import Teardown
from topodiag.runner.rank.ping_pong import RoundTrips
from topodiag.schedule.cases import Case
from topodiag.transport.protocol import Load, Member, Outcome, Readiness, Work

_ORDERS = (Order, Binding, Member, Load, Work, Case)
_REPLIES = (Reply, Failure, Readiness, Outcome, RoundTrips, Teardown, Notice)
_INVENTORY = (Inventory, CpuQuota, Gpus, Gpu, Nic, Bond, Pci, Link, NcclView, Device)

CODEC = Codec((*_ORDERS, *_REPLIES, *_INVENTORY))
