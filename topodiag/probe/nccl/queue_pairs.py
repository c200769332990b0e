"""Moved."""

from topodiag.probe.nccl_log import count_queue_pairs as count_queue_pairs
