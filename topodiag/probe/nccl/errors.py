"""Moved."""

from topodiag.probe.nccl_log import BOOTSTRAP as BOOTSTRAP
from topodiag.probe.nccl_log import Explanation as Explanation
from topodiag.probe.nccl_log import explain_failure as explain_failure
from topodiag.probe.nccl_log import quote_attentions as quote_attentions
