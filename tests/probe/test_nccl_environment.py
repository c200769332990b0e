"""The environment of each NCCL worker."""

from dataclasses import replace

import pytest

from tests.probe.machines import DGX_RAILS, HDR, efa_node, four_nic_node, launch, topology_of
from topodiag.probe.binding import Binding
from topodiag.probe.limits import choose_cpus
from topodiag.probe.nccl_environment import channels_for, nccl_settings, question_environment, worker_profile
from topodiag.probe.place import place
from topodiag.schedule.rounds import LOCAL, PINNED, SITE

BINDING = Binding(
    3, "gpu1", 0, "gpu1/mlx5_1", gpu_uuid="GPU-a", nics=("mlx5_1",), nic_kind="rdma", channels=8
)
TRAINING = {
    "NCCL_IB_HCA": "mlx5_0,mlx5_3",
    "NCCL_CROSS_NIC": "0",
    "NCCL_MAX_NCHANNELS": "2",
    "NCCL_MAX_CTAS": "32",
    "NCCL_NET": "Socket",
    "NCCL_IB_GID_INDEX": "3",
    "NCCL_SOCKET_IFNAME": "eno1",
    "PATH": "/usr/bin",
}


@pytest.fixture(autouse=True)
def no_site_files(tmp_path, monkeypatch):
    monkeypatch.setattr("topodiag.probe.nccl_environment.find_root", lambda *_: tmp_path)


def first_hosts_profiles(machines, topology=None):
    bindings = place(launch(machines, 8), topology, "auto", False).bindings
    return [worker_profile(binding, PINNED, {}) for binding in bindings[:8]]


def test_each_rank_of_an_eight_nic_node_is_pinned_to_its_gpu_nic_and_cpus(build):
    for i, profile in enumerate(first_hosts_profiles(build())):
        assert profile.environment == {
            "CUDA_VISIBLE_DEVICES": f"GPU-{i}-gpu1",
            "NCCL_IB_HCA": f"={DGX_RAILS[i]}",
            "NCCL_NET_PLUGIN_REF_COUNT": "1",
            "NCCL_NVLS_ENABLE": "0",
            "NCCL_PXN_DISABLE": "1",
            "NCCL_MNNVL_ENABLE": "0",
            "NCCL_NCHANNELS_PER_NET_PEER": "8",
            "NCCL_MIN_P2P_NCHANNELS": "8",
            "NCCL_RAS_ENABLE": "0",
            "NCCL_SOCKET_IFNAME": "=eno1",
        }
        assert (profile.cpus, profile.overridden) == ((0, 1, 2, 3, 8) if i < 4 else (4, 5, 6, 7, 9), {})


def test_two_gpus_of_a_four_nic_node_are_pinned_to_each_nic(build):
    names = ("CUDA_VISIBLE_DEVICES", "NCCL_IB_HCA", "NCCL_MIN_P2P_NCHANNELS")
    found = [[p.environment[name] for name in names] for p in first_hosts_profiles(build(four_nic_node))]
    assert found == [[f"GPU-{i}-gpu1", f"=mlx5_{i // 2}", "4"] for i in range(8)]


def test_efa_is_left_to_choose_its_devices(build):
    for i, profile in enumerate(first_hosts_profiles(build(efa_node))):
        environment = profile.environment
        assert not any(name.startswith(("NCCL_IB", "NCCL_TOPO")) for name in environment)
        assert (environment["CUDA_VISIBLE_DEVICES"], environment["NCCL_PXN_DISABLE"]) == (
            f"GPU-{i}-gpu1",
            "1",
        )
        assert environment["NCCL_NCHANNELS_PER_NET_PEER"] == "8"


def test_both_ends_of_a_pair_get_the_same_channels_whatever_their_speeds(build):
    machines = build()
    machines[0].set_port("mlx5_0", rate=HDR)
    bindings = place(
        launch(machines, 8), topology_of(["gpu1", "gpu2"], gbytes_per_s=None), "nccl", False
    ).bindings
    assert ({binding.gbytes_per_s for binding in bindings}, {binding.channels for binding in bindings}) == (
        {25, 50},
        {8},
    )


@pytest.mark.parametrize(("gbytes_per_s", "channels"), [(0.025, 2), (12.5, 2), (25, 4), (100, 16), (1e4, 32)])
def test_channels_grow_with_the_link(gbytes_per_s, channels):
    assert channels_for([], gbytes_per_s) == channels


def test_what_chooses_the_path_is_overridden_and_the_rest_inherited():
    profile = worker_profile(BINDING, PINNED, TRAINING | {"NCCL_COMM_ID": "head:1234"})
    assert profile.overridden == {
        "NCCL_IB_HCA": ("mlx5_0,mlx5_3", "=mlx5_1"),
        "NCCL_MAX_NCHANNELS": ("2", "8"),
        "NCCL_NET": ("Socket", "IB"),
        "NCCL_COMM_ID": ("head:1234", "(unset)"),
    }
    assert "NCCL_COMM_ID" not in profile.environment
    for name in TRAINING.keys() - profile.overridden.keys():
        assert profile.environment[name] == TRAINING[name]


@pytest.mark.parametrize("name", [LOCAL, SITE])
def test_the_other_profiles_choose_the_gpu_and_leave_the_path(name):
    environment = worker_profile(BINDING, name, TRAINING | {"NCCL_RAS_ENABLE": "1"}).environment
    inside = {"NCCL_NET_DISABLE_INTRA": "1", "NCCL_NVLS_ENABLE": "0"} if name == LOCAL else {}
    ours = {"NCCL_RAS_ENABLE": "1", "CUDA_VISIBLE_DEVICES": "GPU-a", "NCCL_NET_PLUGIN_REF_COUNT": "1"}
    assert environment == TRAINING | inside | ours


@pytest.mark.parametrize("variable", ["NCCL_RUN_DIAGNOSTICS", "NCCL_RUN_RAS_DIAGNOSTICS"])
@pytest.mark.parametrize("in_a_file", [False, True])
def test_no_communicator_runs_nccls_own_diagnostics(tmp_path, variable, in_a_file):
    (tmp_path / ".nccl.conf").write_text(f"{variable}=1\n")
    site = {"HOME": str(tmp_path)} if in_a_file else {variable: "1"}
    for name in (PINNED, LOCAL, SITE):
        profile = worker_profile(BINDING, name, site)
        assert (profile.environment[variable], profile.overridden) == ("0", {variable: ("1", "0")})
    assert question_environment(tmp_path / "dump", site)[variable] == "0"


@pytest.mark.parametrize(("name", "value"), [(PINNED, "0"), (LOCAL, "0"), (SITE, "1")])
def test_pairs_set_up_neither_nvls_nor_sharp_but_collectives_keep_both(name, value):
    site = {"NCCL_NVLS_ENABLE": "1", "NCCL_COLLNET_ENABLE": "1"}
    environment = worker_profile(BINDING, name, site).environment
    assert {environment[variable] for variable in site} == {value}


def test_nccl_meets_off_the_rails_unless_the_site_chose_or_a_host_has_no_other_way(build):
    binding = replace(BINDING, bootstrap_interface="eno2")
    cases = ((PINNED, {}), (PINNED, TRAINING), (SITE, {}))
    chosen = [worker_profile(binding, *case).environment.get("NCCL_SOCKET_IFNAME") for case in cases]
    assert chosen == ["=eno2", "eno1", None]
    machines = build()
    del machines[1].addresses["eno1"]
    assert "NCCL_SOCKET_IFNAME" not in first_hosts_profiles(machines)[0].environment


@pytest.mark.parametrize(
    ("near", "allowed", "chosen"),
    [
        (range(56), range(112), range(56)),
        (range(56), range(48, 64), range(48, 56)),
        (range(56), range(55, 71), range(55, 71)),
        ((), range(8), range(8)),
    ],
)
def test_a_worker_takes_the_near_cpus_unless_the_job_has_hardly_any(near, allowed, chosen):
    assert choose_cpus(near, set(allowed)) == set(chosen)


def test_settings_in_nccls_own_files_are_overridden_too(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nccl.conf").write_text("# site\nNCCL_PXN_DISABLE=0\nNCCL_MAX_P2P_NCHANNELS=1\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_MAX_P2P_NCHANNELS=4\r\n")
    assert worker_profile(BINDING, PINNED, {"HOME": str(tmp_path)}).overridden == {
        "NCCL_PXN_DISABLE": ("0", "1"),
        "NCCL_MAX_P2P_NCHANNELS": ("4", "8"),
    }


def test_an_ethernet_rail_goes_through_sockets_on_exactly_its_interface():
    binding = replace(BINDING, nics=("rail1",), nic_kind="ethernet", interface="rail1")
    environment = worker_profile(
        binding, PINNED, {"NCCL_SOCKET_IFNAME": "eno1", "NCCL_NET": "IB"}
    ).environment
    assert (environment["NCCL_NET"], environment["NCCL_SOCKET_IFNAME"]) == ("Socket", "=rail1")


@pytest.mark.parametrize("name", [PINNED, LOCAL, SITE])
def test_ranks_on_one_gpu_pose_as_hosts_that_meet_on_loopback(name):
    bindings = [replace(BINDING, rank=rank, shares_gpu=True, interface="lo") for rank in (0, 1)]
    first, second = (
        worker_profile(binding, name, {"NCCL_HOSTID": "same"}).environment for binding in bindings
    )
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert (first["NCCL_NET"], first["NCCL_SOCKET_IFNAME"]) == ("Socket", "=lo")


def test_recorded_settings_hold_no_other_variable_and_no_secret():
    kept = {"NCCL_IB_PKEY": "1", "NCCL_IB_HCA": "=mlx5_0:1", "FI_PROVIDER": "efa"}
    secret = {
        "NCCL_PROFILER_TOKEN": "abc",
        "NCCL_API_KEY": "abc",
        "NCCL_EXPORT": "https://me:abc@host.example",
    }
    found = nccl_settings(kept | secret | {"AWS_SECRET_ACCESS_KEY": "abc", "PATH": "/bin", "FILE": "x"})
    assert found == kept | dict.fromkeys(secret, "(withheld)")
