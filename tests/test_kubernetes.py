"""configs/job.yaml: its pods' own commands and environment, each on a node of the lab, with no kubelet."""

import importlib.util
import json
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.launching import CHECKOUT, Job
from tests.measuring import failures
from tests.needs import unavailable

SERVICE, JOB = yaml.safe_load_all((CHECKOUT / "configs/job.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
FIRST_POD = f"{JOB['metadata']['name']}-0.{POD['subdomain']}"


def as_started(index):
    """Return one pod's command and variables, as a kubelet makes them."""
    env = {
        each["name"]: each.get("value") or {INDEX: str(index)}[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in CONTAINER["env"]
    }
    words = (*CONTAINER["command"], *CONTAINER["args"])
    return [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in words], env


def test_the_service_the_job_and_its_command_agree():
    words, _ = as_started(0)
    assert (SERVICE["metadata"]["name"], SERVICE["spec"]["clusterIP"]) == (POD["subdomain"], "None")
    assert SERVICE["spec"]["selector"] == {"job-name": JOB["metadata"]["name"]}
    assert f"--master-addr={FIRST_POD}" in words
    assert {f"--nnodes={JOB['spec'][count]}" for count in ("completions", "parallelism")} < set(words)
    assert f"--nproc-per-node={CONTAINER['resources']['limits']['nvidia.com/gpu']}" in words


def test_the_pods_name_a_slow_nic(lab):
    if importlib.util.find_spec("torch") is None:
        unavailable("install the torch extra")
    fabric = lab(nodes=4, rails=1, mbit=100)
    fabric.set_rate("node2/rail0", "leaf0", 25)
    (fabric.folder / "pod-a.yaml").write_text(fabric.topology.read_text())
    for hosts in Path("/etc/netns").glob(f"{fabric.folder.name}-node*/hosts"):  # what the Service's DNS gives
        hosts.write_text(f"{hosts.read_text()}{fabric.address('node0')} {FIRST_POD}\n")
    counts = {"--nnodes=64": "--nnodes=4", "--nproc-per-node=8": "--nproc-per-node=1"}
    image = (
        f"PATH={Path(sys.executable).parent}:/usr/bin:/bin",
        f"PYTHONPATH={CHECKOUT}",
        "MPI4PY_LIBMPI=none",
    )
    with ExitStack() as stack:
        pods = []
        for index in range(4):
            words, env = as_started(index)
            line = ["env", "-i", *image, *map("=".join, env.items()), *(counts.get(w, w) for w in words)]
            pod = Job(fabric.inside(f"node{index}", []), line, cwd=fabric.folder)
            pods.append(stack.enter_context(pod))
        ended = [pod.finish(400) for pod in pods]
    assert [done.returncode for done in ended] == [1, 0, 0, 0], [done.stdout + done.stderr for done in ended]
    (result,) = fabric.folder.glob("topodiag-runs/*/result.json")
    assert failures(json.loads(result.read_text())) == [("endpoint", "node2/rail0")], ended[0].stdout
