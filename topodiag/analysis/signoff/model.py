"""Moved."""

from topodiag.analysis.sign_off import STAGES as STAGES
from topodiag.analysis.sign_off import Cleared as Cleared
from topodiag.analysis.sign_off import SignedRun as SignedRun
from topodiag.analysis.sign_off import SignOff as SignOff
from topodiag.analysis.sign_off import Stage as Stage
from topodiag.analysis.sign_off import StageName as StageName
