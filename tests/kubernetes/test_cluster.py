"""The chart's device plugin on the real kubelet, containerd and API server, with simulated GPUs.

A cluster takes long to start, so this is one test, in steps that each check a promise.
"""

import pytest
from kubernetes.cluster import PODS, RESOURCES, UNPRIVILEGED, gpu_nodes, running_cluster, works
from kubernetes.nvidia_specs import OPERATORS_SPEC
from support import GiB, MiB, Out

GPU, MEMORY = "nvidia.com/gpu", "gpuslice.io/memory-gib"
OUT_OF_MEMORY = 2
QUARTER, HALF = (4 * GiB - 72 * MiB), (8 * GiB - 144 * MiB)  # Less the driver's and MPS's own.
CONFIG = """
version: v1
sharing: {{mps: {{resources: [{{name: nvidia.com/gpu, replicas: {replicas}}}]}}}}
gpuslice: {{mode: {mode}, kubernetes: {{byMemory: [1], mountMpsShm: {shm}}}}}
"""


def container(script="exec sleep 1000", resource=GPU, amount=1, name="main", **fields):
    return {
        "name": name,
        "image": "localhost/workload:test",
        "command": ["sh", "-c", script],
        "resources": {"limits": {resource: amount}},
        **fields,
    }


def configure(cluster, replicas, mode="auto", shm=False):
    """As the values of NVIDIA's chart have it."""
    config = CONFIG.format(replicas=replicas, mode=mode, shm=shm)
    files = [f"--set-literal=config.map.shared={config}", "--set=config.map.whole=version: v1"]
    cluster.install(*files, "--set=config.default=shared")


def offers(cluster, resource, count):
    cluster.wait(lambda: cluster.allocatable(resource) == count, f"{count} {resource}")


def label(cluster, name, value):
    cluster.request("/api/v1/nodes/node1", "PATCH", {"metadata": {"labels": {name: value}}})


def one_pod_is_refused_at_its_cap_while_its_neighbour_finishes(cluster):
    cluster.create("greedy", container("gpuslice-load --memory 5G"))
    cluster.create("modest", container("gpuslice-load --memory 3G"))
    assert (cluster.outcome("greedy"), cluster.outcome("modest")) == ("Failed", "Succeeded")
    assert "OUT_OF_MEMORY" in cluster.log("greedy", "main")


def an_unprivileged_pod_has_one_cap_whatever_its_environment(cluster):
    tenant = cluster.running("tenant")
    first = cluster.job(tenant).init()
    bare = cluster.job(tenant, "env", "-i").init()
    for job in first, bare:
        assert job.meminfo()[1] == QUARTER
        multiprocessors = 16
        assert job.ok("cuDeviceGetAttribute", Out("i"), multiprocessors, 0) <= 108 // 4
    first.alloc(2 * GiB)
    assert bare.try_alloc(2 * GiB) == OUT_OF_MEMORY
    assert first.eval("os.getuid()") == 1234
    assert gpu_nodes(first) == ["nvidia1"]  # GPU 0, since the minor numbers are reversed
    bare.send("os._exit(0)")
    return first


def a_pod_reaches_only_its_own_slice(cluster):
    root = cluster.job(cluster.running("sized"))
    assert root.eval("os.getuid()") == 0
    assert root.eval("os.listdir('/run/gpuslice')") == ["mps"]
    assert root.eval("len(os.listdir('/run/gpuslice/mps'))") == 1
    assert root.eval("sorted(os.listdir('/run/gpuslice-slice'))") == ["ledger", "mps", "pid.sock"]
    for path in "/run/gpuslice-slice", "/run/gpuslice-slice/mps", "/etc/ld.so.preload":
        assert not root.eval(f"os.access('{path}', os.W_OK)")
    assert root.init().meminfo()[1] == 3 * GiB


def slices_are_named_after_their_containers(cluster):
    labels = {"namespace": "default", "pod": "tenant", "container": "main"}
    entry = cluster.slices()["default/tenant/main"]
    assert (entry["labels"], entry["mode"]) == (labels, "overlap")
    metrics = cluster.request(
        f"{PODS}/{cluster.ready_pod()['metadata']['name']}:9835/proxy/metrics"
    )
    series = [line for line in metrics.splitlines() if line.endswith(f" {QUARTER}")]
    assert any(all(f'{k}="{v}"' in line for k, v in labels.items()) for line in series), metrics


def a_container_with_both_resources_is_told_to_choose(cluster):
    cluster.create("both", container(resources={"limits": {GPU: 1, MEMORY: 1}}))
    cluster.wait(lambda: "asks for both" in str(cluster.status("both")), "the reason")
    cluster.delete("both")


def mps_and_its_clients_outlive_the_agents_pod(cluster, job):
    cluster.delete(cluster.ready_pod()["metadata"]["name"])
    assert works(job)
    cluster.ready_pod()
    assert works(job)
    entry = cluster.slices()["default/tenant/main"]
    assert entry["warnings"] == [] and entry["gpus"][0]["memory_used"] > 2 * GiB


def the_plugin_returns_to_a_new_kubelet(cluster, job):
    name = cluster.ready_pod()["metadata"]["name"]
    path = f"/var/log/pods/default_{name}_*/plugin/*.log"
    count = lambda: cluster.on_node("sh", "-c", f"cat {path}").count("registered")  # noqa: E731
    before = count()
    cluster.control("restart", "kubelet")
    cluster.wait(lambda: count() >= before + 2, "both resources to be registered again")
    assert works(job) and "default/tenant/main" in cluster.slices()


def old_pods_keep_their_limits_and_their_room_under_a_new_configuration(cluster):
    configure(cluster, replicas=2, shm=True)
    offers(cluster, GPU, 2)  # The tenant's quarter, and the one half that fits beside it.
    cluster.create("half", container())
    cluster.create("waiting", container())
    half = cluster.job(cluster.running("half")).init()
    assert half.meminfo()[1] == HALF
    half.eval("os.mkdir('/dev/shm/note')")
    assert cluster.on_node("ls", "/dev/shm/gpuslice") == "note\n"
    assert cluster.status("waiting")["phase"] == "Pending"

    old = cluster.running("tenant")
    cluster.kill(old)
    assert cluster.job(cluster.running("tenant", 1)).init().meminfo()[1] == QUARTER

    cluster.delete("tenant")
    assert cluster.job(cluster.running("waiting")).init().meminfo()[1] == HALF


def mode_isolated_needs_no_mps_in_the_pod(cluster):
    configure(cluster, replicas=3, mode="isolated")
    cluster.delete("half", "waiting", "sized")
    offers(cluster, GPU, 3)
    script = "gpuslice-load --memory 4G && ! gpuslice-load --memory 6G 2>/dev/null"
    cluster.create("alone", container(script, securityContext=UNPRIVILEGED))
    assert cluster.outcome("alone") == "Succeeded"
    assert "cannot" not in cluster.log("alone", "main")  # It has its GPU's turn page.


def nvidias_runtime_takes_our_pods_though_it_refuses_a_uuid(cluster):
    uuid = cluster.ls()["gpus"][0]["uuid"]
    by_name = container(
        "true", resources={}, env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": uuid}]
    )
    cluster.create("by-name", by_name, runtimeClassName="nvidia")
    cluster.create("classy", container("gpuslice-load --memory 1G"), runtimeClassName="nvidia")
    assert (cluster.outcome("by-name"), cluster.outcome("classy")) == ("Failed", "Succeeded")
    assert f"management.nvidia.com/gpu={uuid}" in str(cluster.status("by-name"))


def the_node_is_left_to_the_operator_while_it_upgrades_the_driver(cluster):
    cluster.wait(lambda: not cluster.slices(), "the slices to be freed")
    label(cluster, "nvidia.com/gpu.deploy.device-plugin", "paused-for-driver-upgrade")
    cluster.wait(lambda: not cluster.pods("app.kubernetes.io/name=gpuslice"), "its pods to go")
    assert cluster.leftovers() == []


def a_label_chooses_the_configuration_and_without_the_operator_a_variable_names_gpus(cluster):
    cluster.on_node("mv", f"/var/run/cdi/{OPERATORS_SPEC}", "/run")
    label(cluster, "nvidia.com/device-plugin.config", "whole")
    label(cluster, "nvidia.com/gpu.deploy.device-plugin", "true")
    offers(cluster, GPU, 2)
    cluster.create("whole", container("gpuslice-load --memory 15G"), runtimeClassName="nvidia")
    assert cluster.outcome("whole") == "Succeeded"
    cluster.wait(lambda: not cluster.slices(), "the slices to be freed")


def the_dra_driver_says_which_gate_it_lacks_and_publishes_nothing(cluster):
    cluster.on_node("mv", f"/run/{OPERATORS_SPEC}", "/var/run/cdi")
    cluster.on_node(
        "kubectl", "create", "configmap", "own", "--from-literal=usual=", "--from-literal=whole="
    )
    cluster.install("--set=driver=dra,oldestScheduler=1.34,config.name=own,config.default=usual")
    script = "cat /var/log/pods/*/dra/*.log 2>/dev/null; true"
    cluster.wait(lambda: "DRAConsumableCapacity" in cluster.on_node("sh", "-c", script), "why")
    assert cluster.ready_pod()["metadata"]["labels"]["gpuslice.io/config"] == "whole"
    assert not any(
        s["spec"].get("devices") for s in cluster.items(f"{RESOURCES}/resourceslices").values()
    )


def uninstalling_restores_the_node(cluster):
    cluster.uninstall()
    assert cluster.leftovers() == []
    offers(cluster, GPU, 0)


@pytest.mark.timeout(600)
def test_a_node_from_installing_the_chart_to_uninstalling_it():
    with running_cluster(gpus="2x16GiB") as cluster:
        configure(cluster, replicas=4)
        offers(cluster, GPU, 4)
        offers(cluster, MEMORY, 15)
        overrides = {
            "LD_PRELOAD": "",
            "GPUSLICE_SLICE": "",
            "CUDA_MPS_PIPE_DIRECTORY": "/nowhere",
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "100",
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=99G",
        }
        env = [{"name": name, "value": value} for name, value in overrides.items()]
        cluster.create(
            "tenant", container(securityContext=UNPRIVILEGED, env=env), restartPolicy="Always"
        )
        # Its init container is larger, and must be held to its own size.
        script = "gpuslice-load --memory 5G && ! gpuslice-load --memory 7G"
        first = container(script, MEMORY, 6, name="first")
        cluster.create("sized", container(resource=MEMORY, amount=3), initContainers=[first])

        one_pod_is_refused_at_its_cap_while_its_neighbour_finishes(cluster)
        job = an_unprivileged_pod_has_one_cap_whatever_its_environment(cluster)
        a_pod_reaches_only_its_own_slice(cluster)
        slices_are_named_after_their_containers(cluster)
        a_container_with_both_resources_is_told_to_choose(cluster)
        mps_and_its_clients_outlive_the_agents_pod(cluster, job)
        the_plugin_returns_to_a_new_kubelet(cluster, job)
        old_pods_keep_their_limits_and_their_room_under_a_new_configuration(cluster)
        mode_isolated_needs_no_mps_in_the_pod(cluster)
        nvidias_runtime_takes_our_pods_though_it_refuses_a_uuid(cluster)
        the_node_is_left_to_the_operator_while_it_upgrades_the_driver(cluster)
        a_label_chooses_the_configuration_and_without_the_operator_a_variable_names_gpus(cluster)
        the_dra_driver_says_which_gate_it_lacks_and_publishes_nothing(cluster)
        uninstalling_restores_the_node(cluster)
