"""What a test does when a program that it needs is not there."""

import os

import pytest


def unavailable(reason, required=True):
    """Skip, except where a skip would let CI pass without these tests."""
    (pytest.fail if required and os.environ.get("CI") else pytest.skip)(reason)
