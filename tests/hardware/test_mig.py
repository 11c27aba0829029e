"""MIG instances are devices like any other."""

import json

import pytest
from support import GiB, MiB, Out, wait_until
from support.agent import Agent, gpu, hold, ls, on_gpu, refusal, run, slices

OOM = 2
# The other answer to each question that NVIDIA's documents leave open.
OTHER_WORLD = {
    "mig_visibility": "one",
    "mig_old_uuid": "instance",
    "mig_parent_queries": "denied",
    "mig_other_queries": "parent",
    "mig_lists": "gpu_instance",
    "mig_xids": "instance",
}
either_world = pytest.mark.parametrize("world", [{}, OTHER_WORLD], ids=["usual", "other"])


@pytest.fixture
def divided(machine):
    """GPU 0 has 80 GiB and instances; GPU 1 is plain."""

    def make(layout="40GiB+20GiB+10GiB", **knobs):
        return machine(f"mig.0={layout}", gpus="1x80GiB,1x16GiB", **knobs)

    return make


def indices(box):
    return [(one["index"], one.get("instance")) for one in ls(box)["gpus"]]


def holders(box):
    """What is really held on each instance's GPU instance, by the instance's number."""
    return {g["instance"]: g["memory_held"] for g in box.inspect()["gpus"] if "instance" in g}


def test_instances_are_listed_in_their_parents_place(divided):
    box = divided("40GiB+0+10GiB")
    assert indices(box) == [(0, 0), (0, 2), (1, None)]
    parent, _, first, _ = box.uuids()
    assert gpu(box)["uuid"] == first and first.startswith("MIG-")
    assert gpu(box)["memory_total"] == 40 * GiB
    assert gpu(box)["mig"] == {
        "parent": parent,
        "gpu_instance": 1,
        "compute_instance": 0,
        "profile": "3g.40gb",
        "device_nodes": [],  # There is no kernel module to list them.
        "mps_clients": 25,
    }
    assert "\n0:2  MIG-" in box.run("gpuslice", "ls").stdout
    assert 'gpu="0:2"' in box.run("gpuslice", "metrics").stdout
    assert box.run("gpuslice", "doctor").returncode == 0


@either_world
def test_an_instance_is_sliced_in_both_modes_with_a_daemon_each(world, divided):
    box = divided(**world)
    uuids = box.uuids()[2:]
    jobs = [
        hold(box, "--gpu 0:0 --memory 4G --compute 50 --mode overlap").init(),
        hold(box, f"--gpu {uuids[1][:12]} --memory 4G --compute 50 --mode overlap").init(),
        hold(box, "--memory 4G --mode isolated", env={"CUDA_VISIBLE_DEVICES": uuids[2]}).init(),
    ]
    for job in jobs:
        assert job.meminfo()[1] == 4 * GiB
        assert (job.try_alloc(3 * GiB), job.try_alloc(GiB)) == (0, OOM)
    assert all(3 * GiB < held < 4 * GiB for held in holders(box).values())
    assert len({client["server_pid"] for client in on_gpu(box, "mps_client")}) == 2
    sms = [job.ok("cuDeviceGetAttribute", Out("i"), 16, 0) for job in jobs]
    assert sms == [22, 14, 15]
    status = ls(box)
    assert [one["memory_unmanaged"] for one in status["gpus"]] == [0] * 4
    assert [one["gpus"][0]["instance"] for one in status["slices"]] == [0, 1, 2]


@either_world
def test_nvml_shows_a_job_the_parent_with_its_own_instance_and_size(world, divided):
    box = divided(**world)
    hold(box, "--gpu 0:1 --memory 1G --mode isolated").init()
    job = hold(box, "--gpu 0:1 --memory 4G --mode isolated").init()
    parent = job.nvml_device(0)
    assert job.ok("nvmlDeviceGetCount_v2", Out("I")) == 1
    assert job.ok("nvmlDeviceGetCudaComputeCapability", parent, Out("i"), Out("i")) == (8, 0)
    assert job.ok("nvmlDeviceGetMemoryInfo", parent, Out("QQQ"))[0] == 4 * GiB
    assert list(job.nvml_processes()) == [job.pid]
    instance = job.ok("nvmlDeviceGetMigDeviceHandleByIndex", parent, 0, Out())
    uuid = job.ok("nvmlDeviceGetUUID", instance, Out("40s56x"), 96)
    assert uuid.decode() == box.uuids()[3]
    assert job.status("nvmlDeviceGetMigDeviceHandleByIndex", parent, 1, Out()) == 6


def test_a_whole_instance_is_left_as_it_is(divided):
    box = divided()
    job = hold(box, "--gpu 0:2").init()
    assert job.meminfo()[1] == 10 * GiB - 256 * MiB
    assert "GPU 0:2 is taken whole" in refusal(run(box, "--gpu 0:2 --memory 1G"))


def test_a_command_that_drops_the_library_is_still_led_to_its_instance(divided):
    box = divided()
    job = box.job("gpuslice", "run", "--gpu=0:2", "--", "env", "-u", "LD_PRELOAD").init()
    assert (job.try_alloc(9 * GiB), job.try_alloc(GiB)) == (0, OOM)
    assert [held > 0 for held in holders(box).values()] == [False, False, True]


def test_a_job_gets_at_most_one_instance(divided):
    box = divided()
    assert "no other GPU beside" in refusal(run(box, "--gpu 0:0,0:1 --memory 1G"))
    assert "no other GPU beside" in refusal(run(box, "--gpu 1,0:1 --memory 1G"))
    assert "only 1 is not divided" in refusal(run(box, "--gpus 2 --memory 1G"))
    assert "choose one of 0:0, 0:1, 0:2" in refusal(run(box, "--gpu 0 --memory 1G"))
    assert "no other GPU beside" in box.run("gpuslice", "mps", "start", "--gpu=0:0,0:1").stderr
    assert "cannot suspend" in refusal(run(box, "--gpu 0:0 --memory 1G --suspendable"))


@either_world
def test_memory_that_compute_instances_share_counts_once(world, divided):
    box = divided("40GiB:1:2", **world)
    usable = 40 * GiB - 256 * MiB
    assert [one["memory_usable"] for one in ls(box)["gpus"][:2]] == [usable // 3, usable * 2 // 3]
    small = hold(box, "--gpu 0:0").init()
    assert (small.try_alloc(12 * GiB), small.try_alloc(2 * GiB)) == (0, OOM)
    large = hold(box, "--gpu 0:1 --share 1/2 --mode overlap").init()
    assert large.try_alloc(12 * GiB) == 0
    assert [one["memory_unmanaged"] for one in ls(box)["gpus"]] == [0, 0, 0]

    box.job(env={"CUDA_VISIBLE_DEVICES": box.uuids()[2]}).init().alloc(6 * GiB)
    assert "programs outside gpuslice hold 6.29 GiB" in refusal(run(box, "--gpu 0:1 --memory 8G"))


@either_world
def test_a_fault_on_the_parent_reaches_every_instance(world, divided):
    box = divided(**world)
    size = "--memory 1G --mode isolated"
    jobs = [hold(box, f"--gpu {name} {size} --name on-{name}") for name in ("0:1", "1")]

    def has_struck():
        box.set("xid.0=79")  # Until the agent has subscribed, it is not heard.
        return [one["healthy"] for one in ls(box)["gpus"]] == [False, False, False, True]

    wait_until(has_struck, "the fault to reach them")
    warnings = {name: one["warnings"] for name, one in slices(box).items()}
    assert warnings == {"on-0:1": ["the driver reported Xid error 79"], "on-1": []}
    assert all(job.exit() == 0 for job in jobs)

    box.set("xid.0=79")
    box.set("mig.0=20GiB")
    assert "Xid error 79" in refusal(run(box, "--gpu 0:0"))


def test_an_instance_can_be_destroyed_as_soon_as_its_gpu_is_drained(divided):
    box = divided()
    assert run(box, "--gpu 0:1 --memory 1G --mode overlap").returncode == 0
    box.run("sh", "-c", "gpuslice drain 0 --wait && gpuslice-sim set mig.0=none", check=True)


def test_the_agent_notices_what_an_administrator_changes(divided, tmp_path):
    box = divided("off")
    Agent(box, tmp_path, "gpuslice: {mps: {idleTimeout: 0s}}")
    assert indices(box) == [(0, None), (1, None)]
    box.set("mig.0=none")
    assert "MIG mode, and has no instances" in refusal(run(box, "--gpu 0 --memory 1G"))
    advice = box.run("gpuslice", "doctor").stdout
    assert "nvidia-smi mig" in advice and "gpu-reset" not in advice

    box.set("mig.0=40GiB+20GiB")
    stays = hold(box, "--gpu 0:0 --memory 4G --name stays").init()
    hold(box, "--gpu 0:1 --memory 4G --mode isolated --name idle")
    assert "in use" in box.run("gpuslice-sim", "set", "mig.0=20GiB").stderr
    # The new instance has the old one's number, and its handle.
    box.set("mig.0=40GiB+10GiB+10GiB")
    assert run(box, "--gpu 0:1 --memory 9G", "gpuslice-load", "--kernels=1").returncode == 0
    assert indices(box) == [(0, 0), (0, 1), (0, 2), (1, None)]
    assert "is no longer there" in slices(box)["idle"]["warnings"][0]
    assert slices(box)["idle"]["enforced_by"] == ["library"]
    assert stays.try_alloc(GiB) == 0 and not slices(box)["stays"]["warnings"]


def test_draining_a_gpu_covers_the_instances_that_it_has_later(divided):
    box = divided()
    box.run("gpuslice", "drain", "0", check=True)
    box.set("mig.0=20GiB")
    assert ["drained" in one for one in ls(box)["gpus"]] == [True, False]
    assert "undrain 0" in box.run("gpuslice", "undrain", "0:0").stderr
    box.run("gpuslice", "undrain", "0", check=True)
    assert run(box, "--gpu 0:0").returncode == 0


def test_the_self_test_passes_on_an_instance(divided):
    words = ["--gpu", "0:1", "--json", "--only", "cap,view,mps"]
    result = divided().run("gpuslice", "selftest", *words)
    checks = json.loads(result.stdout)["gpus"][0]["checks"]
    assert [check["verdict"] for check in checks] == ["pass"] * 3, result.stderr
