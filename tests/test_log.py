"""The log: printed under --verbose, and kept in a job's run folder."""

import json
import re

import pytest

from tests.launching import CHECKOUT
from tests.measuring import command, verdict, with_patch
from topodiag.cli.main import MEASURING, OFFLINE

POD = CHECKOUT / "configs/top-of-rack.yaml"


@pytest.mark.parametrize("name", MEASURING | OFFLINE)
def test_every_command_takes_verbose(cli, capsys, name):
    with pytest.raises(SystemExit):
        cli(name, "--help")
    assert "--verbose" in capsys.readouterr().out


@pytest.mark.parametrize("words", [("-v", "show", POD), ("show", POD, "--verbose")])
def test_verbose_adds_the_log_to_standard_error_of_that_command_alone(cli, words):
    status, out, err = cli("topology", *words)
    assert "read top-of-rack.yaml" in err and "topology took" in err
    assert cli("topology", "show", POD) == (status, out, "")


def test_a_name_cannot_start_a_line_of_the_log(cli, saved):
    assert "read a\\nb:" in cli("topology", "show", saved("nodes: n1\nrails: 2", "a\nb"), "-v")[2]


@pytest.mark.untimed
def test_a_job_keeps_what_verbose_prints_and_no_secret(mpirun, tmp_path):
    secrets = {"NCCL_AUTH_TOKEN": "s3cret", "PASSWORD": "s3cret"}
    done = mpirun(2, *command("bisection", "tcp", "--out", "run", "--verbose"), env=secrets)
    assert "verbose" not in json.dumps(verdict(done, 0)["settings"])
    log = (tmp_path / "run/topodiag.log").read_text()
    assert log.splitlines() == re.findall(r"^\S+Z .*", done.stderr, re.M)
    for words in ("transport tcp: as asked", "rank 1 is ", "trials gave", "the verdict is pass"):
        assert words in log
    assert re.search(r"connect [\d.]+ s.* transfer [\d.]+ s", log)
    assert "s3cret" not in log


@pytest.mark.untimed
def test_a_burn_in_keeps_the_rounds_of_its_first_cycle_and_the_time_of_every_step(mpirun, tmp_path):
    (tmp_path / "suite.yaml").write_text("cycles: 3\nsteps:\n- bisection: {size: 1M, iters: 2}\n")
    done = mpirun(2, *command("burnin", "tcp", "suite.yaml", "--out", "run"))
    log = (tmp_path / "run/topodiag.log").read_text()
    assert "cycle=0" in log and "cycle=1" not in log and "cycle 3, step 1 took" in log
    assert "took" not in done.stderr


@pytest.mark.untimed
def test_an_error_of_our_own_leaves_its_traceback(mpirun, tmp_path):
    patch = "from topodiag.runner import sizing\nsizing.trial_load = lambda *_: 1 / 0"
    assert mpirun(2, *with_patch(patch, "bisection", "--transport=tcp", "--out=run")).returncode == 4
    assert "ZeroDivisionError" in (tmp_path / "run/topodiag.log").read_text()
