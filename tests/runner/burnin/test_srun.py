"""The srun lines that a supervisor takes."""

import pytest

from topodiag.errors import InputError
from topodiag.runner.burnin.slurm import Srun


@pytest.mark.parametrize("flag", ["--exclusive", "--nodes=4", "-N4"])
def test_a_flag_of_the_allocation_is_refused_by_name(monkeypatch, flag):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "gpu[0-3]")
    assert len(Srun(["srun", "--mpi=pmix", "--cpu-bind=none", "--wait=30"]).hosts) == 4
    with pytest.raises(InputError, match=flag):
        Srun(["srun", flag])
