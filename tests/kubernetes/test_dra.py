"""The chart's DRA driver on two real kubelets, under the real scheduler, with simulated GPUs.

A cluster takes long to start, so this is one test, in steps that each check a promise.
"""

import json
import re

import pytest
from kubernetes.cluster import (
    DRA_GATES,
    PODS,
    RESOURCES,
    UNPRIVILEGED,
    Refused,
    gpu_nodes,
    running_cluster,
    works,
)
from kubernetes.nvidia_specs import OPERATORS_SPEC
from support import BIN, ROOT, GiB, MiB, Out
from support.host import PYTHON

DRIVER = "gpu.gpuslice.io"
CLAIMS = f"{RESOURCES}/namespaces/default/resourceclaims"
RECORDS = "/var/lib/gpuslice/claims"
OUT_OF_MEMORY = 2
MULTIPROCESSORS = 16  # the attribute's number
CALL_AGENT = """import socket, sys
agent = socket.socket(socket.AF_UNIX)
agent.connect("/run/gpuslice/agent.sock")
agent.sendall(sys.stdin.buffer.read())
print(agent.makefile().readline())"""


def ask(name="gpu", count=1, **capacity):
    exactly = {"deviceClassName": DRIVER, "count": count, "capacity": {"requests": capacity}}
    return {"name": name, "exactly": exactly}


def claim(cluster, name, *requests, **parameters):
    devices = {"requests": requests}
    if parameters:
        devices["config"] = [{"opaque": {"driver": DRIVER, "parameters": parameters}}]
    cluster.request(CLAIMS, "POST", {"metadata": {"name": name}, "spec": {"devices": devices}})


def container(*claims, name="main", script="exec sleep 1000", **fields):
    resources = {"claims": [{"name": one} for one in claims]}
    image = "localhost/workload:test"
    return {
        "name": name,
        "image": image,
        "command": ["sh", "-c", script],
        "resources": resources,
        **fields,
    }


def create(cluster, name, *containers, node=None, **spec):
    """A pod. By default it has one container, with the claim of the pod's own name."""
    containers = containers or [container(name, securityContext=UNPRIVILEGED)]
    claims = {one["name"] for c in containers for one in c["resources"]["claims"]}
    spec["resourceClaims"] = [{"name": one, "resourceClaimName": one} for one in sorted(claims)]
    if node:
        spec["nodeSelector"] = {"kubernetes.io/hostname": node}
    cluster.create(name, *containers, **spec)


def published(cluster, node):
    """The node's GPUs in its ResourceSlice."""
    found = cluster.items(f"{RESOURCES}/resourceslices?fieldSelector=spec.nodeName={node}")
    devices = [device for one in found.values() for device in one["spec"].get("devices") or []]
    return [device for device in devices if device["attributes"]["type"]["string"] == "gpu"]


def memory_of(device):
    return int(device["capacity"]["memory"]["value"].removesuffix("Mi")) * MiB


def offers(cluster, node, count):
    cluster.wait(lambda: len(published(cluster, node)) == count, f"{count} GPUs on {node}")


def driver_on_node1(cluster, restarts=0):
    return cluster.running(cluster.ready_pod()["metadata"]["name"], restarts, position=1)


def call_agent(cluster, kind, node="node1", **fields):
    call = json.dumps({"version": 1, "type": kind, **fields})
    return json.loads(cluster.on_node(PYTHON, "-c", CALL_AGENT, node=node, text=call + "\n"))


def size_in(cluster, running):
    job = cluster.job(running).init()
    size = job.meminfo()[1]
    job.send("os._exit(0)")
    return size


def gpus_are_published_with_nvidias_attribute_names(cluster):
    for node in cluster.nodes:
        offers(cluster, node, 2)
    device, gpu = published(cluster, "node2")[0], cluster.ls("node2")["gpus"][0]
    attributes = {name: next(iter(value.values())) for name, value in device["attributes"].items()}
    assert (attributes["uuid"], attributes["productName"]) == (gpu["uuid"], gpu["name"])
    assert (attributes["architecture"], attributes["cudaComputeCapability"]) == ("Ampere", "8.0.0")
    assert {"driverVersion", "cudaDriverVersion", "resource.kubernetes.io/pciBusID"} < set(
        attributes
    )
    assert 0 < gpu["memory_usable"] - memory_of(device) < 100 * MiB
    assert attributes["mps"] is True
    assert device["capacity"]["compute"]["value"] == "100"


def the_scheduler_knows_each_gpu(cluster):
    """Four claims of 10 GiB take four GPUs of 16, and a fifth waits though 23 GiB are left."""
    size = ask(memory="10Gi", compute=30)
    claim(cluster, "mps", size, mode="overlap")
    claim(cluster, "paced", size, burst=True, priority="high")
    create(cluster, "mps", node="node1", restartPolicy="Always")
    create(cluster, "paced", node="node1", restartPolicy="Always")
    for name in "third", "fourth":
        claim(cluster, name, size)
        create(cluster, name, node="node2", restartPolicy="Always")
    for name in "mps", "paced", "third", "fourth":
        cluster.running(name)
    claim(cluster, "fifth", size)
    create(cluster, "fifth")
    cluster.wait(
        lambda: "cannot allocate" in str(cluster.status("fifth")), "the scheduler's answer"
    )
    for node in cluster.nodes:
        assert [gpu["memory_granted"] for gpu in cluster.ls(node)["gpus"]] == [10 * GiB] * 2


def a_claim_is_an_enforced_slice_in_either_mode(cluster):
    found = cluster.ls()
    jobs = {}
    for name in "mps", "paced":
        job = jobs[name] = cluster.job(cluster.running(name), "env", "-i").init()
        assert job.eval("os.getuid()") == 1234 and job.meminfo()[1] == 10 * GiB
        assert (job.try_alloc(11 * GiB), job.try_alloc(GiB)) == (OUT_OF_MEMORY, 0)
        (own,) = (gpu for gpu in found["gpus"] if [gpu["uuid"]] == job.uuids())
        assert gpu_nodes(job) == [f"nvidia{own['minor']}"]
    assert jobs["mps"].ok("cuDeviceGetAttribute", Out("i"), MULTIPROCESSORS, 0) <= 108 * 0.3
    terms = {
        s["name"]: (s["mode"], s["burst"], s["priority"], s["gpus"][0]["compute_limit"])
        for s in found["slices"]
    }
    assert terms == {
        "default/mps": ("overlap", False, "normal", 30),
        "default/paced": ("isolated", True, "high", 30),
    }
    return list(jobs.values())


def a_successor_waits_for_its_predecessors_room(cluster):
    cluster.request(f"{PODS}/third?gracePeriodSeconds=0", "DELETE")
    assert size_in(cluster, cluster.running("fifth")) == 10 * GiB
    assert "gpuslice" not in cluster.warnings("fifth")
    assert set(cluster.slices("node2")) == {"default/fourth", "default/fifth"}


def containers_and_pods_that_share_a_claim_share_its_cap(cluster):
    claim(cluster, "shared", ask(memory="4Gi"))
    create(
        cluster, "pair", container("shared", name="a"), container("shared", name="b"), node="node1"
    )
    create(cluster, "friend", container("shared"), node="node1")
    places = cluster.running("pair"), cluster.running("pair", position=1), cluster.running("friend")
    first, *others = (cluster.job(place).init() for place in places)
    first.alloc(2 * GiB)
    assert [job.try_alloc(2 * GiB) for job in others] == [OUT_OF_MEMORY] * 2
    cluster.delete("pair")
    assert others[1].try_alloc(2 * GiB) == 0
    cluster.delete("friend")


def shares_on_several_gpus_are_one_slice(cluster):
    """Each GPU has room for two of these, so the scheduler puts two on one and one on the other."""
    claim(cluster, "wide", ask(count=3, memory="2560Mi", compute=10))
    create(cluster, "wide", node="node2")
    job = cluster.job(cluster.running("wide")).init()
    assert len(job.uuids()) == 2 and gpu_nodes(job) == ["nvidia0", "nvidia1"]
    grants = cluster.slices("node2")["default/wide"]["gpus"]
    sizes = [(grant["memory_limit"], grant["compute_limit"]) for grant in grants]
    assert sizes == [(5 * GiB, 20), (2560 * MiB, 10)]
    assert [job.ok("cuDeviceTotalMem_v2", Out("Q"), device) for device in (0, 1)] == [
        5 * GiB,
        2560 * MiB,
    ]


def two_claims_suit_two_containers_but_not_one(cluster):
    claim(cluster, "left", ask(memory="1Gi"))
    claim(cluster, "right", ask(memory="2Gi"))
    create(
        cluster, "apart", container("left", name="a"), container("right", name="b"), node="node1"
    )
    sizes = [size_in(cluster, cluster.running("apart", position=position)) for position in (0, 1)]
    assert sizes == [GiB, 2 * GiB]
    cluster.on_node("cp", "--archive", RECORDS, "/run/earlier-claims")
    create(cluster, "together", container("left", "right"))
    assert cluster.outcome("together") == "Failed"
    assert "gpuslice-allows-one-claim-in-a-container" in str(cluster.status("together"))


def a_bad_claim_is_told_why(cluster):
    claim(cluster, "typo", ask(memory="1Gi"), mdoe="overlap")
    create(cluster, "typo", node="node1")
    cluster.wait(lambda: "did you mean mode?" in cluster.warnings("typo"), "the event")
    for capacity, complaint in [
        ({"cores": 30}, "are memory and compute"),
        ({"memory": 4000}, "memory is in bytes"),
        ({"memory": "1Gi", "compute": "500m"}, "whole number of percent"),
    ]:
        with pytest.raises(Refused, match=complaint):
            claim(cluster, "bad", ask(**capacity))
    choices = [{"name": "one", "deviceClassName": DRIVER, "capacity": {"requests": {"mem": "1Gi"}}}]
    spec = {"spec": {"devices": {"requests": [{"name": "gpu", "firstAvailable": choices}]}}}
    with pytest.raises(Refused, match="are memory and compute"):
        cluster.request(
            f"{CLAIMS[:-1]}templates", "POST", {"metadata": {"name": "t"}, "spec": spec}
        )


def the_driver_can_publish_only_its_own_node(cluster):
    uid = cluster.ready_pod("node1")["metadata"]["uid"]
    token = cluster.on_node(
        "cat", f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~projected/token/token"
    )

    def as_driver(*arguments, body=""):
        return cluster.attempt(
            "exec", "kubectl", f"--token={token}", *arguments, node="node1", text=body
        )

    def publish(node):
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        body = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": "x"},
        }
        body["spec"] = {"driver": DRIVER, "nodeName": node, "pool": pool}
        path = f"--raw={RESOURCES}/resourceslices?dryRun=All"
        return as_driver("create", path, "--filename=-", body=json.dumps(body))

    assert publish("node1").returncode == 0
    assert "only the GPUs of the node that it runs on" in publish("node2").stderr
    assert "Forbidden" in as_driver("get", f"--raw={CLAIMS}").stderr


def a_gpu_is_withdrawn_while_it_is_drained_or_faulty(cluster):
    second = published(cluster, "node2")[1]
    cluster.on_node(BIN / "gpuslice", "drain", "0", node="node2")
    cluster.wait(lambda: published(cluster, "node2") == [second], "GPU 0 to be withdrawn")
    cluster.on_node("test", "-s", "/var/lib/gpuslice/drained.jsonl", node="node2")  # for a reboot
    cluster.on_node(BIN / "gpuslice", "undrain", "0", node="node2")
    offers(cluster, "node2", 2)
    cluster.set_knobs("mps_start_fails=1", "xid.0=79", node="node2")
    cluster.wait(lambda: published(cluster, "node2") == [second], "GPU 0 to be withdrawn")
    cluster.set_knobs("mps_start_fails=0", node="node2")
    offers(cluster, "node2", 2)


def the_room_of_a_job_that_is_no_claims_is_withheld(cluster):
    request = {"key": "other", "demand": {"memory": 2 * GiB, "gpus": ["0"]}, "lease": {}}
    assert call_agent(cluster, "acquire", "node2", request=request)["type"] == "granted"
    first = lambda: published(cluster, "node2")[:1]  # noqa: E731
    cluster.wait(lambda: [memory_of(gpu) // GiB for gpu in first()] == [13], "less to be offered")


def a_limit_of_one_gpu_gets_a_whole_one_and_the_manuals_pod_runs(cluster):
    """The scheduler comes to GPU 0 first, but that has a job on it."""
    whole = {"limits": {"nvidia.com/gpu": 1}}
    cluster.create("old", container(script="gpuslice-load --memory 15G", resources=whole))
    assert cluster.outcome("old") == "Succeeded"
    manual = (ROOT / "docs/guides/kubernetes.md").read_text()
    (example,) = re.findall(r"```yaml\n(apiVersion: resource.*?)```", manual, re.DOTALL)
    example = example.replace("20Gi", "12Gi").replace("IMAGE", "localhost/workload:test")
    example = example.replace("[python, train.py]", "[gpuslice-load, --memory, 11G]")
    cluster.on_node("kubectl", "create", "--filename=-", text=example)
    assert cluster.outcome("train") == "Succeeded"
    call_agent(cluster, "release", "node2", key="other")
    cluster.wait(lambda: not cluster.slices("node2"), "their slices to be freed")


def each_container_with_a_limit_gets_its_own_gpu_even_where_a_plugin_was(cluster):
    left = {part: {"nvidia.com/gpu": "0"} for part in ("capacity", "allocatable")}
    cluster.request("/api/v1/nodes/node2/status", "PATCH", {"status": left})
    manual = (ROOT / "docs/guides/kubernetes.md").read_text()
    (command,) = re.findall(r"kubectl patch node NODE.*?\n\n", manual, re.DOTALL)
    cluster.on_node("sh", "-c", command.replace("NODE", "node2"))
    # When room is freed, 1.34 may take minutes to try again a pod that has only such limits.
    cluster.delete("old", "train")
    held = lambda: {name for name, one in cluster.items(CLAIMS).items() if one.get("status")}  # noqa: E731
    cluster.wait(lambda: held() == {"mps", "paced"}, "their claims to go")
    sizes = lambda: [memory_of(gpu) // GiB for gpu in published(cluster, "node2")]  # noqa: E731
    cluster.wait(lambda: sizes() == [15, 15], "both GPUs to be offered whole")
    whole = {"limits": {"nvidia.com/gpu": 1}}
    cluster.create("twins", *(container(name=name, resources=whole) for name in "ab"))
    jobs = [cluster.job(cluster.running("twins", position=position)) for position in (0, 1)]
    assert sorted(gpu_nodes(job) for job in jobs) == [["nvidia0"], ["nvidia1"]]
    assert not jobs[0].eval("os.path.exists('/etc/ld.so.preload')")


def label_node2(cluster, name, value):
    cluster.request("/api/v1/nodes/node2", "PATCH", {"metadata": {"labels": {name: value}}})


def the_driver_stays_while_the_operator_evicts_pods(cluster):
    label_node2(cluster, "nvidia.com/gpu.deploy.device-plugin", "paused-for-driver-upgrade")
    cluster.delete("twins")
    cluster.wait(lambda: not cluster.slices("node2"), "its slice to be freed")


def the_driver_leaves_once_the_operator_has_evicted_them(cluster):
    label_node2(cluster, "nvidia.com/gpu-driver-upgrade-state", "pod-restart-required")
    nodes = lambda: {pod["spec"]["nodeName"] for pod in cluster.pods().values()}  # noqa: E731
    cluster.wait(lambda: nodes() == {"node1"}, "gpuslice's pods to leave node2")
    assert cluster.leftovers("node2") == []


def a_claim_can_choose_a_mig_instance(cluster):
    cluster.on_node(BIN / "gpuslice", "drain", "1", "--wait", node="node2")
    cluster.set_knobs("mig.1=8GiB+4GiB", node="node2")
    cluster.on_node(BIN / "gpuslice", "undrain", "1", node="node2")
    uuid = cluster.ls("node2")["gpus"][1]["uuid"]
    node = "{path: /dev/nvidia0, hostPath: /dev/null}"
    entry = f"    - {{name: {uuid}, containerEdits: {{deviceNodes: [{node}]}}}}"
    cluster.on_node(
        "sed", "-i", f"/^devices:/a\\{entry}", f"/var/run/cdi/{OPERATORS_SPEC}", node="node2"
    )
    request = ask(memory="2Gi")
    selector = f"device.attributes['{DRIVER}'].profile == '3g.8gb'"
    request["exactly"]["deviceClassName"] = "mig.gpuslice.io"
    request["exactly"]["selectors"] = [{"cel": {"expression": selector}}]
    claim(cluster, "part", request, mode="overlap")
    create(cluster, "part")
    assert size_in(cluster, cluster.running("part")) == 2 * GiB
    assert cluster.slices("node2")["default/part"]["gpus"][0]["uuid"] == uuid
    cluster.delete("part")


def restarts_leave_running_pods_alone(cluster, jobs):
    before = {name: entry["started"] for name, entry in cluster.slices().items()}
    path = f"{RESOURCES}/resourceslices?fieldSelector=spec.nodeName=node1"
    uids = lambda: {one["metadata"]["uid"] for one in cluster.items(path).values()}  # noqa: E731
    old = uids()
    cluster.control("restart", "kubelet")
    cluster.wait(lambda: uids() - old, "the slice that kubelet deleted to be published again")
    cluster.delete(cluster.ready_pod()["metadata"]["name"])
    assert all(works(job) for job in jobs)
    cluster.ready_pod()
    offers(cluster, "node1", 2)
    assert all(works(job) for job in jobs)
    assert {name: entry["started"] for name, entry in cluster.slices().items()} == before


def what_kubelet_has_forgotten_is_released(cluster):
    """Two claims that were deallocated while the driver was away, and a lease with no claim."""
    cluster.on_node("cp", "--archive", "--no-clobber", "/run/earlier-claims/.", RECORDS)
    records = lambda: len(cluster.on_node("ls", RECORDS).split())  # noqa: E731
    assert records() == 4
    cluster.kill(driver_on_node1(cluster))
    stray = {"key": "kubernetes/1", "demand": {"memory": GiB}, "lease": {"any_user": True}}
    assert call_agent(cluster, "acquire", request=stray)["type"] == "granted"
    cluster.wait(lambda: records() == 2, "the claims to be dropped")
    cluster.wait(lambda: set(cluster.slices()) == {"default/mps", "default/paced"}, "two slices")


def what_is_lost_while_the_api_server_is_away_is_made_again(cluster, job, other_job):
    """Both pods lose their CDI specs. "paced", which has `other_job`, loses its slice too."""
    old = cluster.slices()["default/paced"]
    other_job.send("os._exit(0)")
    paced = cluster.running("paced")
    driver = driver_on_node1(cluster, restarts=1)
    cluster.on_node("touch", "/run/kube-apiserver.held", node="control")
    cluster.control("restart", "kube-apiserver", node="control")
    cluster.on_node("sh", "-c", "rm /var/run/cdi/*gpuslice*")
    cluster.kill(driver)
    call_agent(cluster, "release", key=old["lease"])
    specs = lambda: cluster.on_node("ls", "/var/run/cdi").count("gpuslice")  # noqa: E731
    cluster.wait(lambda: specs() == 3, "the GPUs' spec and both claims'")
    started = lambda: cluster.slices().get("default/paced", old)["started"]  # noqa: E731
    cluster.wait(lambda: started() > old["started"], "a new slice")
    assert works(job)

    cluster.on_node("rm", "/run/kube-apiserver.held", node="control")
    ready = ["exec", "kubectl", "get", "--raw=/readyz"]
    cluster.wait(lambda: cluster.attempt(*ready, node="control").returncode == 0, "the API server")
    cluster.kill(paced)
    assert size_in(cluster, cluster.running("paced", paced.restarts + 1)) == 10 * GiB
    assert works(job)


def pods_get_their_slices_back_after_a_reboot(cluster):
    restarts = {name: cluster.running(name).restarts for name in ("mps", "paced")}
    cluster.reboot("node1")
    for name, count in restarts.items():
        assert size_in(cluster, cluster.running(name, count + 1)) == 10 * GiB
    assert [gpu["memory_granted"] for gpu in cluster.ls()["gpus"]] == [10 * GiB] * 2
    offers(cluster, "node1", 2)


def uninstalling_restores_the_node(cluster):
    cluster.delete("mps", "paced")
    cluster.wait(lambda: not cluster.slices(), "the slices to be freed")
    cluster.uninstall()
    assert cluster.leftovers() == []


@pytest.mark.timeout(900)
def test_two_nodes_from_installing_the_chart_to_uninstalling_it():
    with running_cluster(gpus="2x16GiB", nodes=2, gates=DRA_GATES) as cluster:
        cluster.install("--set=driver=dra,metrics.enabled=false")
        gpus_are_published_with_nvidias_attribute_names(cluster)
        the_scheduler_knows_each_gpu(cluster)
        jobs = a_claim_is_an_enforced_slice_in_either_mode(cluster)
        a_successor_waits_for_its_predecessors_room(cluster)
        containers_and_pods_that_share_a_claim_share_its_cap(cluster)
        shares_on_several_gpus_are_one_slice(cluster)
        two_claims_suit_two_containers_but_not_one(cluster)
        a_bad_claim_is_told_why(cluster)
        the_driver_can_publish_only_its_own_node(cluster)
        cluster.delete("fourth", "fifth", "wide", "apart", "together", "typo")
        a_gpu_is_withdrawn_while_it_is_drained_or_faulty(cluster)
        the_room_of_a_job_that_is_no_claims_is_withheld(cluster)
        a_limit_of_one_gpu_gets_a_whole_one_and_the_manuals_pod_runs(cluster)
        each_container_with_a_limit_gets_its_own_gpu_even_where_a_plugin_was(cluster)
        the_driver_stays_while_the_operator_evicts_pods(cluster)
        a_claim_can_choose_a_mig_instance(cluster)
        the_driver_leaves_once_the_operator_has_evicted_them(cluster)
        restarts_leave_running_pods_alone(cluster, jobs)
        what_kubelet_has_forgotten_is_released(cluster)
        what_is_lost_while_the_api_server_is_away_is_made_again(cluster, *jobs)
        pods_get_their_slices_back_after_a_reboot(cluster)
        uninstalling_restores_the_node(cluster)
