"""The entry point."""

import pytest

from topodiag.cli.main import MEASURING, OFFLINE


def test_help_lists_every_command_once_and_fits_a_terminal(cli, capsys):
    with pytest.raises(SystemExit):
        cli("--help")
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert sorted(line.split()[0] for line in listed) == sorted([*OFFLINE, *(f"{n}*" for n in MEASURING)])
    assert max(map(len, listed)) <= 80
