"""Moved."""

from topodiag.probe.nccl_environment import CHANNEL_GBYTES_PER_S as CHANNEL_GBYTES_PER_S
from topodiag.probe.nccl_environment import LOOPBACK as LOOPBACK
from topodiag.probe.nccl_environment import QUEUE_PAIRS_FOR_A_BOND as QUEUE_PAIRS_FOR_A_BOND
from topodiag.probe.nccl_environment import UNSET as UNSET
from topodiag.probe.nccl_environment import Profile as Profile
from topodiag.probe.nccl_environment import channels_for as channels_for
from topodiag.probe.nccl_environment import nccl_settings as nccl_settings
from topodiag.probe.nccl_environment import question_environment as question_environment
from topodiag.probe.nccl_environment import worker_profile as worker_profile
