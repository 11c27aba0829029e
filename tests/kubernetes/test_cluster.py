"""The chart on the real kubelet, containerd and API server, with simulated GPUs.

A cluster takes long to start, so this is one test, in steps that each check a promise.
"""

import json
import subprocess

import pytest
from kubernetes.cluster import CHART, HELM, PODS, Cluster
from support import BIN, GiB, MiB, Out, require

GPU, MEMORY = "nvidia.com/gpu", "gpuslice.io/memory-gib"
OUT_OF_MEMORY = 2
QUARTER, HALF = (4 * GiB - 72 * MiB), (8 * GiB - 144 * MiB)  # Less the driver's and MPS's own.
CONFIG = """
version: v1
sharing: {{mps: {{resources: [{{name: nvidia.com/gpu, replicas: {replicas}}}]}}}}
gpuslice: {{mode: {mode}, kubernetes: {{byMemory: [1], mountMpsShm: {shm}}}}}
"""
UNPRIVILEGED = {
    "runAsUser": 1234,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}


def container(script="exec sleep 1000", resource=GPU, amount=1, name="main", **fields):
    return {
        "name": name,
        "image": "localhost/workload:test",
        "command": ["sh", "-c", script],
        "resources": {"limits": {resource: amount}},
        **fields,
    }


class Node:
    def __init__(self, cluster):
        self.cluster = cluster

    def create(self, name, main, **spec):
        spec = {"containers": [main], "restartPolicy": "Never", **spec}
        spec["terminationGracePeriodSeconds"] = 1
        self.cluster.request(PODS, "POST", {"metadata": {"name": name}, "spec": spec})

    def delete(self, *names):
        for name in names:
            self.cluster.request(f"{PODS}/{name}", "DELETE")
        self.cluster.wait(lambda: not set(names) & set(self.cluster.pods()), f"{names} to go")

    def outcome(self, name):
        ended = lambda: {self.cluster.status(name)["phase"]} & {"Succeeded", "Failed"}  # noqa: E731
        return self.cluster.wait(ended, f"{name} to end").pop()

    def ls(self):
        return json.loads(self.cluster.on_node(BIN / "gpuslice", "ls", "--json"))

    def slices(self):
        return {entry["name"]: entry for entry in self.ls()["slices"]}

    def configure(self, replicas, mode="auto", shm=False):
        values = ["--set=image.repository=localhost/gpuslice,image.tag=test"]
        values += [f"--set-literal=config={CONFIG.format(replicas=replicas, mode=mode, shm=shm)}"]
        self.cluster.on_node("helm", "upgrade", "--install", "gpuslice", CHART, *values)

    def offers(self, resource, count):
        self.cluster.wait(
            lambda: self.cluster.allocatable(resource) == count, f"{count} {resource}"
        )

    def ready_pod(self):
        def ready():
            for pod in self.cluster.pods("app.kubernetes.io/component=node").values():
                conditions = {c["type"]: c["status"] for c in pod["status"].get("conditions", [])}
                if conditions.get("Ready") == "True":
                    return pod
            return None

        return self.cluster.wait(ready, "gpuslice's pod to be ready")


def works(job):
    return job.launch(job.kernel(), 1000) == 0 and job.status("cuCtxSynchronize") == 0


def one_pod_is_refused_at_its_cap_while_its_neighbour_finishes(node):
    node.create("greedy", container("gpuslice-load --memory 5G"))
    node.create("modest", container("gpuslice-load --memory 3G"))
    assert (node.outcome("greedy"), node.outcome("modest")) == ("Failed", "Succeeded")
    assert "OUT_OF_MEMORY" in node.cluster.log("greedy", "main")


def an_unprivileged_pod_has_one_cap_whatever_its_environment(node):
    tenant = node.cluster.running("tenant")
    first = node.cluster.job(tenant).init()
    bare = node.cluster.job(tenant, "env", "-i").init()
    for job in first, bare:
        assert job.meminfo()[1] == QUARTER
        multiprocessors = 16
        assert job.ok("cuDeviceGetAttribute", Out("i"), multiprocessors, 0) <= 108 // 4
    first.alloc(2 * GiB)
    assert bare.try_alloc(2 * GiB) == OUT_OF_MEMORY
    assert first.eval("os.getuid()") == 1234
    bare.send("os._exit(0)")
    return first


def a_pod_reaches_only_its_own_slice(node):
    root = node.cluster.job(node.cluster.running("sized"))
    assert root.eval("os.getuid()") == 0
    assert root.eval("os.listdir('/run/gpuslice')") == ["mps"]
    assert root.eval("len(os.listdir('/run/gpuslice/mps'))") == 1
    assert root.eval("sorted(os.listdir('/run/gpuslice-slice'))") == ["ledger", "mps", "pid.sock"]
    for path in "/run/gpuslice-slice", "/run/gpuslice-slice/mps", "/etc/ld.so.preload":
        assert not root.eval(f"os.access('{path}', os.W_OK)")
    assert root.init().meminfo()[1] == 3 * GiB


def slices_are_named_after_their_containers(node):
    labels = {"namespace": "default", "pod": "tenant", "container": "main"}
    entry = node.slices()["default/tenant/main"]
    assert (entry["labels"], entry["mode"]) == (labels, "overlap")
    metrics = node.cluster.request(
        f"{PODS}/{node.ready_pod()['metadata']['name']}:9835/proxy/metrics"
    )
    series = [line for line in metrics.splitlines() if line.endswith(f" {QUARTER}")]
    assert any(all(f'{k}="{v}"' in line for k, v in labels.items()) for line in series), metrics


def a_container_with_both_resources_is_told_to_choose(node):
    node.create("both", container(resources={"limits": {GPU: 1, MEMORY: 1}}))
    node.cluster.wait(lambda: "asks for both" in str(node.cluster.status("both")), "the reason")
    node.delete("both")


def mps_and_its_clients_outlive_the_agents_pod(node, job):
    node.delete(node.ready_pod()["metadata"]["name"])
    assert works(job)
    node.ready_pod()
    assert works(job)
    entry = node.slices()["default/tenant/main"]
    assert entry["warnings"] == [] and entry["gpus"][0]["memory_used"] > 2 * GiB


def the_plugin_returns_to_a_new_kubelet(node, job):
    name = node.ready_pod()["metadata"]["name"]
    path = f"/var/log/pods/default_{name}_*/plugin/*.log"
    count = lambda: node.cluster.on_node("sh", "-c", f"cat {path}").count("registered")  # noqa: E731
    before = count()
    node.cluster.control("restart", "kubelet")
    node.cluster.wait(lambda: count() >= before + 2, "both resources to be registered again")
    assert works(job) and "default/tenant/main" in node.slices()


def old_pods_keep_their_limits_and_their_room_under_a_new_configuration(node):
    node.configure(replicas=2, shm=True)
    node.offers(GPU, 2)  # The tenant's quarter, and the one half that fits beside it.
    node.create("half", container())
    node.create("waiting", container())
    half = node.cluster.job(node.cluster.running("half")).init()
    assert half.meminfo()[1] == HALF
    half.eval("os.mkdir('/dev/shm/note')")
    assert node.cluster.on_node("ls", "/dev/shm/gpuslice") == "note\n"
    assert node.cluster.status("waiting")["phase"] == "Pending"

    old = node.cluster.running("tenant")
    node.cluster.on_node("ctr", "-n", "k8s.io", "task", "kill", "--signal=KILL", old)
    assert node.cluster.job(node.cluster.running("tenant", 1)).init().meminfo()[1] == QUARTER

    node.delete("tenant")
    assert node.cluster.job(node.cluster.running("waiting")).init().meminfo()[1] == HALF


def mode_isolated_needs_no_mps_in_the_pod(node):
    node.configure(replicas=3, mode="isolated")
    node.delete("half", "waiting", "sized")
    node.offers(GPU, 3)
    script = "gpuslice-load --memory 4G && ! gpuslice-load --memory 6G 2>/dev/null"
    node.create("alone", container(script, securityContext=UNPRIVILEGED))
    assert node.outcome("alone") == "Succeeded"
    assert "cannot" not in node.cluster.log("alone", "main")  # It has its GPU's turn page.


def uninstalling_restores_the_node(node):
    node.cluster.wait(lambda: not node.slices(), "the slices to be freed")
    node.cluster.on_node("helm", "uninstall", "gpuslice")
    node.cluster.wait(lambda: not node.cluster.pods("app.kubernetes.io/name=gpuslice"), "its pods")
    places = ["/run/gpuslice", "/var/lib/gpuslice", "/dev/shm/gpuslice"]
    assert node.cluster.on_node("find", *places, "-mindepth", "1") == ""
    assert "gpuslice" not in node.cluster.on_node("ls", "/var/lib/kubelet/device-plugins")
    assert "nvidia-cuda-mps" not in node.cluster.on_node("ps", "-eo", "comm")
    node.offers(GPU, 0)


@pytest.mark.timeout(600)
def test_a_node_from_installing_the_chart_to_uninstalling_it():
    node = Node(Cluster(gpus="2x16GiB"))
    try:
        node.configure(replicas=4)
        node.offers(GPU, 4)
        node.offers(MEMORY, 15)
        overrides = {
            "LD_PRELOAD": "",
            "GPUSLICE_SLICE": "",
            "CUDA_MPS_PIPE_DIRECTORY": "/nowhere",
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "100",
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=99G",
        }
        env = [{"name": name, "value": value} for name, value in overrides.items()]
        node.create(
            "tenant", container(securityContext=UNPRIVILEGED, env=env), restartPolicy="Always"
        )
        # Its init container is larger, and must be held to its own size.
        script = "gpuslice-load --memory 5G && ! gpuslice-load --memory 7G"
        first = container(script, MEMORY, 6, name="first")
        node.create("sized", container(resource=MEMORY, amount=3), initContainers=[first])

        one_pod_is_refused_at_its_cap_while_its_neighbour_finishes(node)
        job = an_unprivileged_pod_has_one_cap_whatever_its_environment(node)
        a_pod_reaches_only_its_own_slice(node)
        slices_are_named_after_their_containers(node)
        a_container_with_both_resources_is_told_to_choose(node)
        mps_and_its_clients_outlive_the_agents_pod(node, job)
        the_plugin_returns_to_a_new_kubelet(node, job)
        old_pods_keep_their_limits_and_their_room_under_a_new_configuration(node)
        mode_isolated_needs_no_mps_in_the_pod(node)
        uninstalling_restores_the_node(node)
    except BaseException:
        print(node.cluster.describe())
        raise
    finally:
        node.cluster.close()


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("image.repository=", "set image.repository"),
        ("config=x,configMap.name=y", "not both"),
        ("hostPaths.mpsShm=/dev/shm", "mpsShm"),
        ("migStrategy=mixed", "migStrategy"),
    ],
)
def test_the_chart_names_a_value_that_it_cannot_use(values, complaint):
    require(HELM.exists(), "needs deps/test-kubernetes.conda")
    command = [HELM, "template", CHART, "--set=image.repository=x", f"--set={values}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0 and complaint in result.stderr
