"""Moved."""

from topodiag.topology.fabric import NO_HOP as NO_HOP
from topodiag.topology.fabric import Forwarding as Forwarding
from topodiag.topology.fabric import Traces as Traces
from topodiag.topology.fabric import hops_by_port as hops_by_port
from topodiag.topology.fabric import port_number as port_number
from topodiag.topology.fabric import why_unusable as why_unusable
