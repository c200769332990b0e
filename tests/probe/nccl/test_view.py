"""Moved."""

from tests.probe.test_nccl_view import CAPTURED as CAPTURED
