"""The entry point."""

import subprocess
import sys

import pytest

from topodiag.cli.main import MEASURING, OFFLINE


def test_help_lists_every_command_once_and_fits_a_terminal(cli, capsys):
    with pytest.raises(SystemExit):
        cli("--help")
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert sorted(line.split()[0] for line in listed) == sorted([*OFFLINE, *(f"{n}*" for n in MEASURING)])
    assert max(map(len, listed)) <= 80


def test_the_help_of_a_measuring_command_imports_no_large_library():
    program = (
        "import atexit, sys\n"
        "atexit.register(lambda: print({'numpy', 'scipy', 'pydantic', 'yaml'} & set(sys.modules)))\n"
        "from topodiag.cli.main import main\n"
        "main(['diagnose', '--help'])"
    )
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "--transport" in out
    assert out.endswith("set()\n")
