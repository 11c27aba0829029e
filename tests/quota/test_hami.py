"""With no agent, HAMi-core's variables give the same limits."""

import re
import stat
import struct

import pytest
from support import GiB, MiB, Out

INVALID_VALUE, OOM = 1, 2
LIMIT = "CUDA_DEVICE_MEMORY_LIMIT"


@pytest.fixture
def host(machine):
    return machine(gpus="2x16GiB", context_memory=0)


def test_processes_that_share_a_file_share_a_limit(host, hami):
    limited = hami(host, **{LIMIT: "1Gi"})
    limited.job().init().alloc(600 * MiB)
    assert limited.job().init().try_alloc(600 * MiB) == OOM
    assert f"cap of 1 GiB ({LIMIT})" in limited.stderr()
    hami(host, **{LIMIT: "1Gi"}).job().init().alloc(600 * MiB)


def test_a_changed_limit_applies_without_deleting_the_file(host, hami):
    limited = hami(host)
    limited.job(**{LIMIT: "0.5g"}).init().alloc(512 * MiB)
    assert limited.job(**{LIMIT: "2048m"}).init().meminfo() == (1536 * MiB, 2 * GiB)


@pytest.mark.parametrize("value", [None, "", "0", "1t"])
def test_no_limit_or_a_huge_one_shows_the_whole_gpu(value, host, hami):
    job = hami(host, **{LIMIT: value}).job().init()
    assert job.meminfo() == host.job().init().meminfo()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (LIMIT, "lots"),
        (f"{LIMIT}_15", "1.5"),
        ("CUDA_DEVICE_SM_LIMIT_0", "-3"),
        ("GPU_CORE_UTILIZATION_POLICY", "maybe"),
        ("LIBCUDA_LOG_LEVEL", "loud"),
    ],
)
def test_a_value_that_cannot_be_read_fails_cuinit_by_name(name, value, host, hami):
    limited = hami(host, **{name: value})
    job = limited.job()
    assert job.status("cuInit", 0) == INVALID_VALUE
    assert job.status("cuDevicePrimaryCtxRetain", Out(), 0) != 0
    assert f'cannot read {name}="{value}"' in limited.stderr()


def test_log_level_zero_keeps_refusals_quiet(host, hami):
    limited = hami(host, **{LIMIT: "1g"}, LIBCUDA_LOG_LEVEL=0)
    assert limited.job().init().try_alloc(2 * GiB) == OOM
    assert limited.stderr() == ""


def test_nvml_keeps_its_numbering_and_needs_no_cuda(host, hami):
    job = hami(host, **{f"{LIMIT}_0": "1g"}, CUDA_VISIBLE_DEVICES=1).job()
    devices = [job.nvml_device(index) for index in range(2)]
    assert job.ok("nvmlDeviceGetCount_v2", Out("I")) == 2
    totals = [job.ok("nvmlDeviceGetMemoryInfo", device, Out("3Q"))[0] for device in devices]
    assert totals == [16 * GiB, GiB]


def test_hamis_own_state_file_is_left_alone(host, hami):
    limited = hami(host, **{LIMIT: "1g"})
    state = struct.pack("i", 19920718) + bytes(1000)
    limited.ledger.write_bytes(state)
    limited.job().init().alloc(GiB)
    assert limited.job().init().try_alloc(1) == OOM
    assert limited.ledger.read_bytes() == state


def test_any_user_can_share_the_file_and_the_umask_is_untouched(host, hami):
    limited = hami(host, **{LIMIT: "1g"})
    job = limited.job()
    job.eval("os.umask(0o77)")
    assert job.init().eval("os.umask(0)") == 0o77
    assert stat.S_IMODE(limited.ledger.stat().st_mode) == 0o666


def test_the_variables_cannot_raise_a_slices_limit(host, new_slice, tmp_path):
    variables = {LIMIT: "8g", f"{LIMIT}_0": "8g", "CUDA_DEVICE_MEMORY_SHARED_CACHE": tmp_path / "x"}
    job = new_slice(host, GiB).job(**variables).init()
    assert job.meminfo() == (GiB, GiB)
    assert job.try_alloc(2 * GiB) == OOM


def test_a_process_without_limits_takes_those_of_a_job_only_while_that_runs(host, hami):
    limited = hami(host)
    first = limited.job(**{f"{LIMIT}_0": "1g"}).init()
    watcher = limited.job()
    assert watcher.ok("nvmlDeviceGetMemoryInfo", watcher.nvml_device(), Out("3Q"))[0] == GiB
    assert limited.job(**{LIMIT: "8g"}).init().exit() == 0
    assert "keeps to its own limits" in limited.stderr()
    second = limited.job().init()
    assert first.exit() == 0
    third = limited.job().init()
    assert [job.try_alloc(2 * GiB) for job in (second, third)] == [OOM, OOM]
    assert [second.exit(), third.exit()] == [0, 0]
    assert limited.job().init().try_alloc(2 * GiB) == 0


def test_each_variable_that_is_ignored_is_named(host, hami, new_slice):
    names = ["ACTIVE_OOM_KILLER", "CUDA_DISABLE_CONTROL", "CUDA_OVERSUBSCRIBE", "CUDA_REDIRECT"]
    names += ["CUDA_TASK_PRIORITY", "RECORD_KERNEL_INTERVAL"]
    limits = {f"{LIMIT}_0": "1g", "CUDA_DEVICE_SM_LIMIT": "50"}
    for limited, also in ((hami(host), []), (new_slice(host, GiB), list(limits))):
        limited.job(**dict.fromkeys(names, 1), **limits).init().ok("cuInit", 0)
        assert sorted(re.findall(r"(\w+) is ignored", limited.stderr())) == sorted(names + also)
