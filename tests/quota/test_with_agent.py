"""The library under `gpuslice run`, with the real agent keeping its ledger."""

import struct

import pytest
from support import GiB, MiB, Out, agent, require_root, wait_until

OOM = 2
OFFSET = 5_000_000  # Above every real PID.
CONTEXT = 400 * MiB  # Unlike the library's estimate.
AWKWARD = {"gpus": "3x16GiB", "cuda_order": "reversed", "context_memory": CONTEXT}
MODES = {"isolated": "program", "overlap": "mps_client"}
NEW_PID_NAMESPACE = ("unshare", "--pid", "--kill-child", "--mount-proc")


class Granted:
    """A slice from the agent, and further processes in it. The library tells each one's PID."""

    def __init__(self, box, directory, options):
        self.box = box
        self._log = directory / "stderr"
        leader = agent.hold(box, f"--name job {options}")
        self._env = {**leader.eval("dict(os.environ)"), "LIBCUDA_LOG_LEVEL": 3}

    def job(self, *prefix, **env):
        with self._log.open("a") as stderr:
            return self.box.job(*prefix, env={**self._env, **env}, stderr=stderr)

    def stderr(self):
        return self._log.read_text()

    def used(self):
        gpus = agent.slices(self.box)["job"]["gpus"]
        return {gpu["uuid"]: gpu["memory_used"] for gpu in gpus if gpu["memory_used"]}


def nvml_memory(job, index):
    total, _, used = job.ok("nvmlDeviceGetMemoryInfo", job.nvml_device(index), Out("3Q"))
    return total, used


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("place", ["host", "shifted PIDs", "PID namespace", "old container"])
def test_every_order_of_devices_charges_the_right_gpu_and_pid(place, mode, machine, tmp_path):
    prefix = NEW_PID_NAMESPACE if place in ("PID namespace", "old container") else ()
    if prefix:
        require_root()
    offset = OFFSET if place == "shifted PIDs" else 0
    pids = "host" if place == "old container" else "namespace"
    box = machine(**AWKWARD, pid_offset=offset, nvml_pids=pids)
    granted = Granted(box, tmp_path, f"--gpu 2,0 --memory 1G --mode {mode}")
    every = box.uuids()
    uuids = [every[2], every[0]]

    for order in ("0", "1", "1,0", "0,1", uuids[1], ",".join(reversed(uuids))):
        indices = [uuids.index(word) if word in uuids else int(word) for word in order.split(",")]
        job = granted.job(*prefix, CUDA_VISIBLE_DEVICES=order)
        assert job.uuids() == [uuids[index] for index in indices]
        for ordinal, index in reversed(list(enumerate(indices))):
            job.init(ordinal)
            assert job.meminfo() == (GiB - CONTEXT, GiB)
            assert nvml_memory(job, index) == (GiB, CONTEXT)
            job.alloc(GiB - CONTEXT)
            assert job.try_alloc(1) == OOM

        (process,) = agent.on_gpu(box, MODES[mode])
        full = {uuids[index]: GiB for index in indices}
        holdings = zip(every, process["gpus"])
        assert {uuid: gpu["memory_held"] for uuid, gpu in holdings if gpu["contexts"]} == full
        listed = job.pid if place == "PID namespace" else process["pid"] + offset
        assert f"NVML lists this process as {listed};" in granted.stderr()
        wait_until(lambda full=full: granted.used() == full, "`ls` to show the charge")
        assert job.exit() == 0
    assert "cannot tell" not in granted.stderr()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("offset", [0, OFFSET], ids=["PID namespaces", "shifted PIDs"])
def test_processes_that_start_together_share_the_cap_exactly(offset, mode, machine, tmp_path):
    """With shifted PIDs even the agent's word is no help; otherwise it tells them apart."""
    require_root()
    box = machine(context_memory=CONTEXT, pid_offset=offset, nvml_pids="host")
    granted = Granted(box, tmp_path, f"--memory 4G --mode {mode}")
    jobs = [granted.job(*NEW_PID_NAMESPACE) for _ in range(6)]
    for job in jobs:
        job.ok("cuInit", 0)
    box.set(context_time="1s")
    for job in jobs:
        job.start("cuDevicePrimaryCtxRetain", Out(), 0)
    for job in jobs:
        result, context = job.receive()
        assert result == 0
        job.ok("cuCtxSetCurrent", context)

    for job in jobs:
        job.alloc(200 * MiB)
    jobs[0].alloc(4 * GiB - len(jobs) * (CONTEXT + 200 * MiB))
    assert [job.try_alloc(1) for job in jobs] == [OOM] * len(jobs)
    processes = agent.on_gpu(box, MODES[mode])
    assert sum(process["gpus"][0]["memory_held"] for process in processes) == 4 * GiB
    if not offset:
        for process in processes:
            assert f"NVML lists this process as {process['pid']};" in granted.stderr()
        wait_until(lambda: agent.gpu(box)["memory_unmanaged"] == 0, "each to be counted once")


@pytest.mark.parametrize("mode", MODES)
def test_memory_that_is_put_to_sleep_serves_another_process_until_it_wakes(mode, machine, tmp_path):
    """As vLLM's sleep mode does it: the addresses stay, and what is behind them comes and goes."""
    granted = Granted(machine(context_memory=CONTEXT), tmp_path, f"--memory 2G --mode {mode}")
    sleeper, other = granted.job().init(), granted.job().init()
    size = 2 * GiB - 2 * CONTEXT
    request = (Out(), size, struct.pack("4i16x", 1, 0, 1, 0), 0)
    address = sleeper.ok("cuMemAddressReserve", Out(), size, 0, 0, 0)
    for _ in range(2):
        handle = sleeper.ok("cuMemCreate", *request)
        sleeper.ok("cuMemMap", address, size, 0, handle, 0)
        assert other.try_alloc(1) == OOM
        sleeper.ok("cuMemUnmap", address, size)
        sleeper.ok("cuMemRelease", handle)
        borrowed = other.alloc(size)
        assert sleeper.status("cuMemCreate", *request) == OOM
        other.free(borrowed)
