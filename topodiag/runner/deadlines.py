"""Moved."""

from topodiag.runner.settings import DEFAULT_TIMEOUT_S as DEFAULT_TIMEOUT_S
from topodiag.runner.settings import collective_timeout_s as collective_timeout_s
from topodiag.runner.settings import flag_words as flag_words
from topodiag.runner.settings import nccl_answer_timeout_s as nccl_answer_timeout_s
from topodiag.runner.settings import order_timeout_s as order_timeout_s
from topodiag.runner.settings import parse_timeout as parse_timeout
from topodiag.runner.settings import reply_timeout_s as reply_timeout_s
from topodiag.runner.settings import round_timeout_s as round_timeout_s
from topodiag.runner.settings import startup_timeout_s as startup_timeout_s
