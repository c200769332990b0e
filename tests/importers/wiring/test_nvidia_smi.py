"""The GPUs' nearest NICs, from `nvidia-smi topo -m`."""

import pytest

from tests.importers.wiring import exports
from tests.importers.wiring.exports import fabric, parse
from topodiag.errors import InputError


def test_nvidia_smi_says_which_gpus_use_which_rail(cli, saved):
    gpus = saved(exports.NVIDIA_SMI, "gpus")
    for export in exports.ibnetdiscover, exports.slurm_conf, exports.host_file:
        status, out, _ = cli("topology", "import", saved(export(fabric(4, 2))), "--gpus", gpus)
        assert status == 0
        assert [(e.rail, e.gpus) for e in parse(out).endpoints[-2:]] == [
            ("mlx5_0", ("0", "1")),
            ("mlx5_1", ("2", "3")),
        ]


ALL_FAR = """\
\tGPU0\tGPU1\tNIC0\tNIC1\tNIC2\tNIC3\tCPU Affinity
GPU0\t X \tNV18\tSYS\tSYS\tSYS\tSYS\t0-63
GPU1\tNV18\t X \tSYS\tSYS\tSYS\tSYS\t64-127
NIC0: roceP2s0
NIC1: ibP3s0
NIC2: roceP4s0
NIC3: ibP5s0
"""


@pytest.mark.parametrize(
    "text", [exports.ibnetdiscover(fabric(4, 2, 2)), exports.NVIDIA_SMI, ALL_FAR], ids=range(3)
)
def test_a_terminal_s_log_may_have_lost_the_tabs(text):
    assert parse(text.replace("\t", "")) == parse(text)


def test_a_choice_among_equally_near_nics_is_called_a_guess(cli, saved):
    for argv in [saved(ALL_FAR)], [saved("n1\nn2\n", "hosts"), "--gpus", saved(ALL_FAR)]:
        _, out, said = cli("topology", "import", *argv)
        assert parse(out).rails == ("ibP3s0", "ibP5s0")
        assert all(words in said for words in ("no nearest NIC", "is a guess", "--rails"))
    assert "guess" not in " ".join(parse(exports.NVIDIA_SMI).notes)


def test_rails_settle_that_choice(cli, saved):
    _, out, said = cli("topology", "import", saved(ALL_FAR), "--rails", "roceP[2,4]s0")
    assert [(e.rail, e.gpus) for e in parse(out).endpoints] == [("roceP2s0", ("0",)), ("roceP4s0", ("1",))]
    assert "guess" not in said
    assert "has no NIC mlx5_0" in cli("topology", "import", saved(ALL_FAR), "--rails", "mlx5_0")[2]


def test_nic_rows_stand_in_for_lost_nic_columns():
    top = "GPU0 GPU1 CPU Affinity\nGPU0 X NV8 0-15\nGPU1 NV8 X 16-31\n"
    legend = "NIC0: mlx5_0\nNIC1: mlx5_1\n"
    topology = parse(top + "NIC0 SYS PIX\nNIC1 PIX SYS\n" + legend)
    assert {e.rail: e.gpus for e in topology.endpoints} == {"mlx5_1": ("0",), "mlx5_0": ("1",)}
    with pytest.raises(InputError, match="columns and rows are lost"):
        parse(top + legend)
    with pytest.raises(InputError, match="has no NICs"):
        parse(top)
