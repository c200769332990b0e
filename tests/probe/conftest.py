"""Hosts made of files."""

import itertools

import pytest

from tests.probe.machines import Machine, eight_nic_node


@pytest.fixture
def build(tmp_path):
    """Return a function that makes hosts of one shape."""
    numbers = itertools.count()

    def make(shape=eight_nic_node, hosts=("gpu1", "gpu2"), **options):
        machines = [Machine(tmp_path / str(next(numbers)), host) for host in hosts]
        for machine in machines if shape else ():
            shape(machine, **options)
        return machines

    return make
