"""MIG, unified memory and the cap of a cgroup, as NVIDIA's documents have them."""

import pytest
from hardware.cgroups import WITH_CAPS, inside, scratch_cgroup
from support import NOBODY, GiB, MiB, Out, require_root

OOM, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 2, 2, 3, 4, 6
LAYOUT = {"gpus": "1x80GiB,1x16GiB"}


def names(job):
    job.ok("cuInit", 0)
    count = job.ok("cuDeviceGetCount", Out("i"))
    texts = (job.ok("cuDeviceGetName", Out("64s"), 64, i) for i in range(count))
    return [text.rstrip(b"\0").decode().removeprefix("Simulated GPU") for text in texts]


def test_a_process_sees_one_compute_instance_of_each_gpu_instance_or_before_r570_just_one(machine):
    box = machine("mig.0=40GiB:1:2+10GiB", **LAYOUT)
    assert names(box.job()) == [" MIG 1c.3g.40gb", " MIG 1g.10gb", ""]
    box.set(mig_visibility="one")
    assert names(box.job()) == [" MIG 1c.3g.40gb"]


def test_compute_instances_share_memory_and_gpu_instances_do_not(machine):
    box = machine("mig.0=40GiB:1:2+40GiB", **LAYOUT)
    jobs = [box.job(env={"CUDA_VISIBLE_DEVICES": uuid}).init() for uuid in box.uuids()[2:]]
    assert [job.try_alloc(30 * GiB) for job in jobs] == [0, OOM, 0]


def test_nvml_has_gaps_no_utilisation_and_a_parent_that_needs_privilege(machine):
    require_root()
    job = machine("mig.0=0+10GiB", **LAYOUT).job(uid=NOBODY)
    parent = job.nvml_device()
    assert job.status("nvmlDeviceGetMigDeviceHandleByIndex", parent, 0, Out()) == NOT_FOUND
    instance = job.ok("nvmlDeviceGetMigDeviceHandleByIndex", parent, 1, Out())
    assert job.ok("nvmlDeviceGetMemoryInfo", instance, Out("QQQ"))[0] == 10 * GiB
    assert job.status("nvmlDeviceGetMemoryInfo", parent, Out("QQQ")) == NO_PERMISSION
    assert job.status("nvmlDeviceGetUtilizationRates", instance, Out("II")) == NOT_SUPPORTED


@pytest.mark.parametrize("layout", ["", "40", "40GiB:4", "40GiB+40GiB+10GiB", "10GiB:0", "+"])
def test_a_layout_that_the_gpu_cannot_have_is_refused(layout, machine):
    result = machine(**LAYOUT).run("gpuslice-sim", "set", f"mig.0={layout}")
    assert result.returncode == 125 and f"mig cannot be '{layout}'" in result.stderr


@pytest.mark.parametrize("backend", ["dmem", "misc"])
def test_a_cap_on_a_parent_holds_without_showing_and_leaves_out_managed_memory(backend, machine):
    box = machine(driver_version=WITH_CAPS, cgroup_backend=backend)
    with scratch_cgroup() as top:
        root = box.job()
        address = root.eval(
            f"p = ctypes.c_char_p({bytes(top)!r}); ctypes.cast(p, ctypes.c_void_p).value"
        )

        def cap(soft, hard):
            limits = Out("QQQ", address, soft, hard)
            return root.status("nvmlDeviceSetMemoryLimits_v1", root.nvml_device(), limits)

        assert [cap(3 * GiB, 2 * GiB), cap(0, 17 * GiB), cap(0, 2 * GiB)] == [
            INVALID_ARGUMENT
        ] * 2 + [0]
        own, below = box.job(*inside(top)).init(), box.job(*inside(top / "below")).init()
        assert (own.meminfo()[1], below.meminfo()[1]) == (2 * GiB, 16 * GiB - 256 * MiB)
        assert (below.try_alloc(GiB), own.try_alloc(GiB)) == (0, OOM)
        assert own.status("cuMemAllocManaged", Out(), 4 * GiB, 1) == 0
        assert cap(0, GiB) == (INVALID_ARGUMENT if backend == "misc" else 0)
        assert cap(0, 2**64 - 1) == 0 and own.try_alloc(GiB) == 0
