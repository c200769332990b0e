"""Every class that an order or a reply may hold. Under torchrun, no other can be sent or built."""

from topodiag.control.codec import Codec
from topodiag.journal.notice import Notice
from topodiag.probe.hardware.bonds import Bond
from topodiag.probe.hardware.cpus import CpuQuota
from topodiag.probe.hardware.gpus import Gpu, Gpus
from topodiag.probe.hardware.inventory import Inventory
from topodiag.probe.hardware.nics import Nic
from topodiag.probe.hardware.pci import Link, Pci
from topodiag.probe.nccl.view import Device, NcclView
from topodiag.probe.placement.binding import Binding
from topodiag.runner.messages import Failure, Order, Reply
from topodiag.runner.rank.path_evidence import Teardown
from topodiag.runner.rank.ping_pong import RoundTrips
from topodiag.schedule.cases import Case
from topodiag.transport.collective.work import Outcome, Work
from topodiag.transport.protocol import Load, Part, Readiness

_ORDERS = (Order, Binding, Part, Load, Work, Case)
_REPLIES = (Reply, Failure, Readiness, Outcome, RoundTrips, Teardown, Notice)
_INVENTORY = (Inventory, CpuQuota, Gpus, Gpu, Nic, Bond, Pci, Link, NcclView, Device)

CODEC = Codec((*_ORDERS, *_REPLIES, *_INVENTORY))
