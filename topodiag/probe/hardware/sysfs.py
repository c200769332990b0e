"""Moved."""

from topodiag.probe.sysfs import REAL_ROOT as REAL_ROOT
from topodiag.probe.sysfs import ROOT_VARIABLE as ROOT_VARIABLE
from topodiag.probe.sysfs import driver_of as driver_of
from topodiag.probe.sysfs import exists as exists
from topodiag.probe.sysfs import find_root as find_root
from topodiag.probe.sysfs import list_names as list_names
from topodiag.probe.sysfs import read_int as read_int
from topodiag.probe.sysfs import read_text as read_text
