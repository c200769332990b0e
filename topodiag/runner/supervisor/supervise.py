"""Moved."""

from topodiag.runner.burnin.supervise import MOST_FAILED_STARTS as MOST_FAILED_STARTS
from topodiag.runner.burnin.supervise import MOST_RESTARTS as MOST_RESTARTS
from topodiag.runner.burnin.supervise import Plan as Plan
from topodiag.runner.burnin.supervise import Supervisor as Supervisor
