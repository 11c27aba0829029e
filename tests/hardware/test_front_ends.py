"""MIG and the driver's cap, through containers, Slurm and the device plugin."""

import contextlib
import json
import tempfile
from pathlib import Path

import pytest
from containers.workstation import GPUS, IMAGE, Workstation
from hardware.cgroups import WITH_CAPS, scratch_cgroup
from kubernetes.fake_kubelet import Refused
from kubernetes.test_plugin import Node
from slurm.cluster import ALICE, RELEASE, Cluster
from support import GiB, Machine, require_root, wait_until
from support.agent import gpu, ls, refusal, run, slices

OOM = 2
GPU = "nvidia.com/gpu"


def capability_nodes(minor, gpu_instance):
    """As the driver numbers them: after its own two, nine for each of 15 GPU instances."""
    first = 3 + 135 * minor + 9 * gpu_instance
    return {
        f"gpu{minor}/gi{gpu_instance}/access": first,
        f"gpu{minor}/gi{gpu_instance}/ci0/access": first + 1,
    }


def show_capabilities(minor):
    """A script that gives a mount namespace the driver's table of those."""
    nodes = {**capability_nodes(minor, 1), **capability_nodes(minor, 2)}
    table = "".join(f"{name} {number}\\n" for name, number in nodes.items())
    place = "/proc/driver/nvidia-caps"
    cover = "mount -t tmpfs tmpfs /proc/driver"
    return f"{cover} && mkdir {place} && printf '{table}' >{place}/mig-minors"


def paths_of(minor, gpu_instance):
    return [
        f"/dev/nvidia-caps/nvidia-cap{n}" for n in capability_nodes(minor, gpu_instance).values()
    ]


def test_a_container_gets_the_instance_that_it_was_given():
    with Workstation(settings=["mig=off"]) as station:
        station.run("sh", "-ec", show_capabilities(1), check=True)
        station.run("gpuslice-sim", "set", "mig.1=8GiB+4GiB", check=True)
        nodes = [
            {"path": path, "type": "c", "major": 240, "minor": 1}
            for path in ["/dev/nvidia1", *paths_of(1, 1)]
        ]
        spec = json.loads(station.path("/run/cdi/nvidia.json").read_text())
        spec["devices"].append({"name": "1:0", "containerEdits": {"deviceNodes": nodes}})
        station.path("/run/cdi/nvidia.json").write_text(json.dumps(spec))
        station.run("gpuslice", "setup", "containers", check=True)
        station.start_engine("podman")
        start = ["podman", "run", "--network=none", "--device=gpuslice.io/memory=2g"]
        # The other instance would be the better fit.
        result = station.run(*start, f"--device={GPU}=1:0", IMAGE, "gpuslice-load", "--kernels=1")
        assert "MIG 3g.8gb" in result.stdout and "free of 2 GiB" in result.stdout, result


def test_the_driver_holds_a_container_that_has_lost_the_library():
    with Workstation(agent="driverCap: true", settings=[f"driver_version={WITH_CAPS}"]) as station:
        station.run("gpuslice", "setup", "containers", check=True)
        station.start_engine("podman")
        start = ["podman", "run", "--network=none", *GPUS]
        without = "busybox umount /etc/ld.so.preload && exec gpuslice-load --memory=4G"
        device = ["--device=gpuslice.io/memory=2g", "--cap-add=SYS_ADMIN"]
        result = station.run(*start, *device, IMAGE, "sh", "-c", without)
        assert "OUT_OF_MEMORY" in result.stderr and "refused" not in result.stderr, result
        wait_until(lambda: not slices(station), "the slice to be freed")
        assert '"caps"' not in station.run("gpuslice-sim", "inspect").stdout
        told = refusal(run(station, "--memory 2G", *start, IMAGE, "true"))
        assert "give the container a gpuslice.io device" in told


def test_slurm_hands_out_instances_whole_and_in_shards():
    # NVML's GPU 11 has the minor number 0.
    lines = [
        f"Name=gpu Type=sim MultipleFiles={{dir}}/nvidia0,{','.join(paths_of(0, gpu_instance))}\n"
        for gpu_instance in (2, 1)
    ]
    nodes = " ".join(f"mknod {path} c 241 {path[27:]};" for i in (1, 2) for path in paths_of(0, i))
    own_dev = "mkdir -p /run/dev/nvidia-caps /run/dev/shm; cp -a /dev/null /dev/urandom /run/dev"
    prepare = f"{show_capabilities(0)}; {own_dev}; mount --bind /run/dev /dev; {nodes}"
    prepare += " gpuslice-sim set mig.11=8GiB+4GiB"
    with Cluster("shard", gres="".join(lines), gpus=2, prepare=prepare) as node:
        if RELEASE != "22.05":  # which gives an instance one shard.
            job = node.job("--gres=shard:2").init()
            (grant,) = node.slices()[job.id]["gpus"]
            assert (grant["index"], grant["instance"]) == (11, 1)
            assert job.meminfo()[1] == grant["memory_limit"] < 2 * GiB
            job.exit()
            node.wait_for_end()
        both = node.job("--gres=gpu:2")
        assert [one["instance"] for one in node.slices()[both.id]["gpus"]] == [1, 0]
        both.exit()
        node.wait_for_end()

        # With AutoDetect, Slurm names an instance by its UUID.
        uuid = node.status()["gpus"][11]["uuid"]
        node.hook("prolog", 99, CUDA_VISIBLE_DEVICES=uuid, CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50)
        assert node.slices()["99"]["gpus"][0]["uuid"] == uuid


def test_a_slurm_task_puts_the_drivers_cap_on_its_jobs_cgroup():
    """Slurm cannot use a cgroup v2 that has no controllers, so the test lays out the job's."""
    prepare = (
        f"gpuslice-sim set driver_version={WITH_CAPS}; nsenter -t 1 -C mount -t cgroup2 none /mnt"
    )
    with scratch_cgroup() as top, Cluster(agent="driverCap: true", prepare=prepare) as node:
        refused = node.srun("--gres=mps:25", "true", check=False)
        assert "Slurm has given it no cgroup v2" in refused.stdout + refused.stderr
        node.wait_for_end()

        task = top / "job_7/step_0/user/task_0"
        task.mkdir(parents=True)
        facts = {"SLURM_JOB_GPUS": 0, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": 25}
        node.hook("prolog", 7, **facts)
        join = f"echo $$ >/mnt/{task.relative_to(top.parent)}/cgroup.procs"
        script = (
            f"{join}; exec setpriv --reuid={ALICE} --clear-groups --regid={ALICE} gpuslice-slurm"
        )
        facts |= {
            "SLURM_SCRIPT_CONTEXT": "prolog_task",
            "SLURM_JOB_ID": 7,
            "CUDA_VISIBLE_DEVICES": 0,
        }
        node.run("sh", "-ec", script, env=facts)
        (top / "job_8/step_0/user/task_0").mkdir(parents=True)
        stray = node.run("sh", "-ec", script.replace("job_7", "job_8"), env=facts, check=False)
        assert "not the cgroup that Slurm made for it" in stray.stdout
        (cap,) = node.inspect()["gpus"][11]["caps"]
        assert cap["cgroup"] == (top / "job_7").stat().st_ino
        assert cap["hard"] == node.slices()["7"]["gpus"][0]["memory_limit"]
        node.hook("epilog", 7, SLURM_JOB_GPUS=0)
        assert "caps" not in node.inspect()["gpus"][11]


@contextlib.contextmanager
def plugin_node(config, *settings, **knobs):
    require_root()
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, Machine(*settings, **knobs) as box:
        node = Node(box, Path(directory), config, keeper=False)
        try:
            yield node
        finally:
            print(node.agent.log(), node.log(), sep="\n")
            node.kubelet.stop()


def test_the_plugin_follows_nvidias_mig_strategies():
    small, large = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb.shared"
    shared = "{renameByDefault: true, resources: [{name: mig-3g.40gb, replicas: 4}]}"
    config = f"flags: {{migStrategy: mixed}}\nsharing: {{mps: {shared}}}"
    with plugin_node(config, "mig=off", "mig.0=40GiB+10GiB+10GiB", gpus="2x80GiB") as node:
        for resource, count in {GPU: 1, small: 2, large: 4}.items():
            node.has_free(count, resource)
        with pytest.raises(Refused, match="several MIG instances"):
            node.admit("pair", small, 2)
        pod = node.run("quarter", large)
        assert pod.env["NVIDIA_VISIBLE_DEVICES"] == gpu(node.box)["uuid"]
        assert (pod.job.try_alloc(9 * GiB), pod.job.try_alloc(GiB)) == (0, OOM)
        node.delete(pod)
        late = node.admit("late", small)
        node.box.run("gpuslice", "drain", "0", "--wait", check=True)
        node.box.set("mig.0=40GiB")
        wait_until(lambda: len(ls(node.box)["gpus"]) == 2, "the instances to go")
        with pytest.raises(Refused, match="create the pod again"):
            node.kubelet.prepare(late)
        node.kubelet.containers.remove(late)

        node.agent.reconfigure("flags: {migStrategy: single}")
        node.has_free(1)  # A GPU that is out of service may differ.
        node.box.run("gpuslice", "undrain", "0", check=True)
        node.has_free(0)
        wait_until(lambda: "instances of one profile" in node.log(), "the reason")
        wait_until(lambda: not any("mps" in one for one in ls(node.box)["gpus"]), "MPS to stop")
        node.box.set("mig=10GiB+10GiB")
        node.has_free(4)
        node.agent.reconfigure("flags: {migStrategy: none}")
        node.has_free(0)


def test_the_plugin_has_the_driver_cap_its_pod():
    config = "gpuslice: {driverCap: true, mode: isolated, kubernetes: {byMemory: all}}"
    with scratch_cgroup() as top, plugin_node(config, driver_version=WITH_CAPS) as node:
        uid = top.name.rpartition(".")[2].replace("_", "x")
        cgroup = top / f"kubepods/burstable/pod{uid}"
        cgroup.mkdir(parents=True)
        pod = node.admit("a", "gpuslice.io/memory-gib", 3)
        with pytest.raises(Refused, match=r"not known to be one pod's.*ResourceClaimTemplate"):
            node.kubelet.prepare(pod)
        entry = {"PodUID": uid, "ResourceName": pod.resource, "DeviceIDs": {"-1": pod.ids}}
        checkpoint = node.directory / "kubelet/device-plugins/kubelet_internal_checkpoint"
        checkpoint.write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}}))
        node.kubelet.prepare(pod)
        (cap,) = node.box.inspect()["gpus"][0]["caps"]
        assert (cap["cgroup"], cap["hard"]) == (cgroup.stat().st_ino, 3 * GiB)


def test_the_plugin_offers_no_share_that_cannot_have_a_required_cap():
    config = "gpuslice: {driverCap: true, mode: isolated, kubernetes: {byMemory: all}}"
    with plugin_node(config) as node:
        wait_until(lambda: "requires: it needs driver 615" in node.log(), "the reason")
        node.has_free(0, "gpuslice.io/memory-gib")
