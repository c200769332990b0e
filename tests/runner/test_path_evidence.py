"""What a rank makes of a failure. The warnings follow the formats in NCCL's source, from 2.18 to 2.32."""

from dataclasses import replace

import pytest

from topodiag.control.deadline import Deadline
from topodiag.probe.binding import Binding
from topodiag.runner.path_evidence import Cause, PathEvidence
from topodiag.schedule.rounds import EXCHANGE, LOCAL, PINNED
from topodiag.transport.protocol import Member, TransferError, TransferTimeout

RDMA = Binding(0, "gpu1", 0, "gpu1/mlx5_1", nics=("mlx5_1",), nic_kind="rdma")
SOCKETS = replace(RDMA, nics=("eth1",), nic_kind="ethernet", interface="eth1")
ERROR, SILENCE = TransferError("NCCL reported an error"), TransferTimeout(Deadline(30))
CONNECTED = "INFO Channel 00/1 : 0[0] -> 1[0] [send] via NET/IB/0/GDRDMA"
COMPLETION = "WARN NET/IB: Got completion from peer 10.0.0.2<4> with "
NO_ROUTE = (
    "WARN socketPollConnect: connect to 10.0.0.2<4> returned No route to host, exceeded error retry count"
)


@pytest.fixture(autouse=True)
def port(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPODIAG_SYSFS_ROOT", str(tmp_path))
    state = tmp_path / "sys/class/infiniband/mlx5_1/ports/1/state"
    state.parent.mkdir(parents=True)
    state.write_text("4: ACTIVE\n")
    return state


def teardown_after(error, *lines, binding=RDMA, profile=PINNED, failed=True):
    evidence = PathEvidence(binding, Member(EXCHANGE, (0, 1), 0, profile, 1))
    evidence.error = error
    return evidence.check(failed, "".join(f"gpu1:7:7 [0] NCCL {line}\n" for line in lines), False)


@pytest.mark.parametrize(
    "warning",
    [
        COMPLETION + "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_RDMA_WRITE(1) reqSize=0 vendor_err=129",
        COMPLETION + "status=12 opcode=0 len=0 vendor err 129 (Recv)",
        COMPLETION + "error 12, opcode 0, len 0, vendor err 129",
        "WARN Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_1:1",
    ],
)
def test_retries_that_ran_out_are_the_paths_doing(warning):
    teardown = teardown_after(ERROR, CONNECTED, warning, "WARN [Proxy Service 0] Failed to execute operation")
    assert (teardown.cause, teardown.reason) == (Cause.LOST_PACKETS, None)
    assert teardown.warning == warning.removeprefix("WARN ")


@pytest.mark.parametrize(
    ("warning", "fix"),
    [
        ("WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "ulimit -l"),
        ("WARN Call to ibv_create_cq failed with error Cannot allocate memory", "ulimit -l"),
        ("WARN Call to ibv_modify_qp failed with 61 No data available, on dev mlx5_1:1", "NCCL_IB_GID_INDEX"),
        (COMPLETION + "status=IBV_WC_LOC_PROT_ERR(4) opcode=IBV_WC_SEND(0)", "ACS"),
        ("WARN Failed to initialize any NET plugin", "NCCL_NET"),
        ("WARN Cuda failure 2 'out of memory'", "free memory"),
        (NO_ROUTE, "NCCL_SOCKET_IFNAME"),
    ],
)
@pytest.mark.parametrize("error", [ERROR, SILENCE, None])
def test_a_known_fault_of_software_gets_nccls_words_and_the_fix(warning, fix, error):
    teardown = teardown_after(error, warning)
    assert (teardown.cause, teardown.reason.level) == (Cause.SOFTWARE, "incomplete")
    assert warning.removeprefix("WARN ") in teardown.reason.message
    assert fix in teardown.reason.action


def test_where_sockets_are_the_rail_their_silence_is_the_paths():
    assert teardown_after(ERROR, NO_ROUTE, binding=SOCKETS).cause == Cause.LOST_PACKETS
    assert teardown_after(SILENCE, binding=SOCKETS).cause == Cause.SILENCE


def test_an_error_that_we_do_not_know_accuses_no_cable():
    teardown = teardown_after(ERROR, CONNECTED, "WARN NCCL_CROSS_NIC=1 violates the enforced configuration")
    assert teardown.cause == Cause.LIKELY_SOFTWARE
    assert "violates the enforced" in teardown.reason.message


def test_silence_is_the_rails_only_if_nccl_got_as_far_as_the_rail():
    assert teardown_after(SILENCE, CONNECTED).cause == Cause.SILENCE
    assert "NCCL_SOCKET_IFNAME" in teardown_after(SILENCE, "INFO Using network IB").reason.action


def test_a_fall_back_that_never_connected_is_no_dead_cable():
    assert teardown_after(SILENCE, "INFO Using network Socket").reason.kind == "socket-fallback"


@pytest.mark.parametrize("failed", [True, False])
def test_a_port_that_is_down_outranks_advice_on_software(port, failed):
    port.write_text("1: DOWN\n")
    teardown = teardown_after(None, CONNECTED.replace("IB", "Socket"), failed=failed)
    assert (teardown.cause, teardown.reason.kind) == (Cause.PORT_DOWN, "missing")
    assert "libibverbs" not in str(teardown)
    assert [notice.level for notice in teardown.notices] == ["incomplete"] * (not failed)


def test_a_pair_inside_a_domain_does_not_need_its_port(port):
    port.write_text("1: DOWN\n")
    assert teardown_after(SILENCE, profile=LOCAL).cause == Cause.SILENCE


def test_a_remark_of_nccls_never_turns_a_silent_path_into_a_fault_of_software():
    remark = "ATTN cuMem host allocations do not appear to be working; falling back to /dev/shm/nccl"
    teardown = teardown_after(SILENCE, CONNECTED, remark)
    assert (teardown.cause, teardown.warning, teardown.notices) == (Cause.SILENCE, None, ())


@pytest.mark.parametrize(
    ("remark", "targets"),
    [
        ("Invalid value two for NCCL_IB_QPS_PER_CONNECTION, using default 1.", [""]),
        ("External network plugin libnccl-net.so is unsupported", [""]),
        ("MNNVL busId 0x60 NVLink fabric health reports DEGRADED_BANDWIDTH (healthMask 0x1)", ["gpu1"]),
        ("[Service thread] Could not receive type from localRank 0, res=3, closed=1", []),
    ],
)
def test_remarks_that_bear_on_speed_are_quoted_once(remark, targets):
    teardown = teardown_after(None, CONNECTED, f"ATTN {remark}", f"ATTN {remark}", failed=False)
    notes = [notice for notice in teardown.notices if notice.kind == "nccl-attention"]
    assert [note.target for note in notes] == targets
    assert all(note.level == "note" and remark in note.message for note in notes)
