"""Slices are cut from the memory that is really usable, on the right GPU, and given back."""

import os
import signal
import subprocess

import pytest
from support import GiB, MiB, Out, require_root, wait_until
from support.agent import agent_pid, gpu, hold, is_alive, kill, ls, on_gpu, refusal, run, slices

RESERVE, CONTEXT, SERVER = 256 * MiB, 300 * MiB, 32 * MiB
SM_COUNT = 16  # CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT


def fill(job):
    """Allocates all that the job is told is free."""
    job.alloc(job.meminfo()[0] // (2 * MiB) * (2 * MiB))
    return job


@pytest.mark.parametrize("pid_offset", [0, 5_000_000])
def test_four_quarters_fill_a_gpu_beside_an_outsider_and_mps(machine, pid_offset):
    box = machine(pid_offset=pid_offset)
    box.job().init().alloc(2 * GiB)
    jobs = [fill(hold(box, "--share 1/4").init()) for _ in range(4)]

    usable = 16 * GiB - RESERVE - SERVER - CONTEXT - 2 * GiB
    assert [job.meminfo()[1] for job in jobs] == [usable // 4 // MiB * MiB] * 4
    assert {job.ok("cuDeviceGetAttribute", Out("i"), SM_COUNT, 0) for job in jobs} == {26}
    assert {p["pid"] for p in on_gpu(box, "mps_client")} == {job.pid for job in jobs}
    status = gpu(box)
    assert (status["memory_usable"], status["memory_unmanaged"]) == (usable, 2 * GiB + CONTEXT)
    assert [program["memory_used"] for program in status["unmanaged"]] == [2 * GiB + CONTEXT]
    assert "no room" in refusal(run(box, "--memory 100M"))


def test_every_outsider_is_listed_whatever_the_size_of_v3_records(machine):
    box = machine(nvml_long_records=1)
    pids = [box.job().init().pid for _ in range(3)]
    listed = {program["pid"]: program["memory_used"] for program in gpu(box)["unmanaged"]}
    assert listed == dict.fromkeys(pids, CONTEXT)


def test_ls_holds_what_the_contract_promises(machine):
    box = machine()
    job = hold(box, "--memory 4G --compute 25 --name m0").init()
    job.alloc(GiB)
    (uuid,) = box.uuids()
    listing = ls(box)
    (card,), (entry,) = listing["gpus"], listing["slices"]
    assert (card["uuid"], card["index"]) == (uuid, 0)
    assert (card["memory_total"], card["memory_granted"]) == (16 * GiB, 4 * GiB)
    assert (entry["name"], entry["mode"], entry["pids"]) == ("m0", "overlap", [job.pid])
    (grant,) = entry["gpus"]
    assert (grant["uuid"], grant["memory_limit"]) == (uuid, 4 * GiB)
    assert grant["memory_used"] == box.held(pid=job.pid) == GiB + CONTEXT
    assert "1.29 GiB / 4 GiB  25% of SMs  overlap" in box.run("gpuslice", "ls").stdout


def test_unequal_slices_are_best_fit_and_never_pieced_together(machine):
    box = machine(gpus="3x80GiB")
    for name, size in {"whole": "", "60": "60G", "50": "50G", "10": "10G"}.items():
        hold(box, f"--name {name} " + (size and f"--memory {size}"))
    places = {name: entry["gpus"][0]["index"] for name, entry in slices(box).items()}
    assert places == {"whole": 0, "60": 1, "50": 2, "10": 1}
    assert "no room for 35 GiB" in refusal(run(box, "--memory 35G"))


def test_a_whole_gpu_job_gets_all_of_it_and_no_mps(machine):
    box = machine()
    run(box, "--share 1/4", check=True)
    assert on_gpu(box, "mps_server")
    job = fill(hold(box).init())
    assert job.meminfo()[1] == 16 * GiB - RESERVE
    assert not on_gpu(box, "mps_server")
    assert "taken whole" in refusal(run(box, "--memory 1M"))


@pytest.mark.parametrize("mode", ["overlap", "isolated"])
def test_a_job_sees_only_its_own_gpus_in_the_order_it_named(machine, mode):
    box = machine(gpus="3x16GiB", cuda_order="rotated")
    uuids = box.uuids()
    job = hold(box, f"--memory 2G --mode {mode} --gpu {uuids[2][:9]},0")
    assert job.uuids() == [uuids[2], uuids[0]]
    visible = job.eval("os.environ['CUDA_VISIBLE_DEVICES']").split(",")
    for entry, uuid in zip(visible, job.uuids()):
        found = job.ok("nvmlDeviceGetUUID", job.nvml_device(int(entry)), Out("96s"), 96)
        assert found.rstrip(b"\0").decode() == uuid
    job.init(1).alloc(GiB)
    assert [box.held(index, job.pid) for index in range(3)] == [GiB + CONTEXT, 0, 0]
    assert len(on_gpu(box, "mps_client")) == (mode == "overlap")


def test_cuda_visible_devices_means_what_it_means_to_cuda(machine):
    box = machine(gpus="3x16GiB", cuda_order="reversed")
    uuids = box.uuids()

    def chosen(visible, **more):
        job = hold(box, env={"CUDA_VISIBLE_DEVICES": visible, **more})
        seen = job.uuids()
        job.exit()
        return seen

    assert chosen("0") == [uuids[2]]
    assert chosen("0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [uuids[0]]
    assert chosen(uuids[1][:10]) == [uuids[1]]
    for visible, options in [("", ""), ("-1", ""), ("9", ""), ("1", "--gpus 2"), ("1", "--gpu 0")]:
        result = run(box, options, env={"CUDA_VISIBLE_DEVICES": visible})
        assert "CUDA_VISIBLE_DEVICES" in refusal(result)


@pytest.mark.parametrize("size", ["--memory 15G", "--share 3/4", ""])
@pytest.mark.parametrize("pid_offset", [0, 5_000_000])
def test_a_job_started_the_instant_another_exits_finds_the_room(machine, size, pid_offset):
    box = machine(exit_delay="300ms", pid_offset=pid_offset)
    once = f"gpuslice run {size} -- gpuslice-load --memory 11G --kernels 0"
    box.run("sh", "-c", " && ".join([once] * 3), check=True)
    assert len({entry["gpus"][0]["memory_limit"] for entry in slices(box, "--all").values()}) == 1


def test_memory_that_never_comes_back_ends_the_wait(machine):
    box = machine(exit_delay="600s")
    run(box, "--memory 15G", "gpuslice-load", "--memory", "8G", "--kernels", "0", check=True)
    assert "GPU 0 has 7." in refusal(run(box, "--memory 15G"))


def test_a_slice_outlives_its_leader_only_while_a_process_holds_the_gpu(machine):
    box = machine()
    script = "gpuslice-load --duration 99s & echo $!; sleep 99 & echo $!; read go"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    leader = box.popen("gpuslice", "run", "--name=a", "--memory=2G", "sh", "-c", script, **pipes)
    pids = (int(line) for line in leader.stdout if line.strip().isdigit())
    worker, bystander = next(pids), next(pids)
    wait_until(lambda: worker in slices(box)["a"]["pids"], "the worker to start CUDA")
    leader.stdin.close()
    leader.wait(30)
    assert (slices(box)["a"]["state"], slices(box)["a"]["pids"]) == ("ending", [worker])

    box.run("sh", "-c", f"kill {worker}", check=True)
    wait_until(lambda: not slices(box), "the slice to be freed")
    assert is_alive(bystander)
    assert not list((box.state_dir / "slices").iterdir())


def test_a_process_that_comes_after_its_slice_is_refused_cuda(machine):
    box = machine()
    inherited = run(box, "--memory 2G", "env", "-0").stdout.split("\0")[:-1]
    wait_until(lambda: not slices(box), "the slice to be freed")
    late = box.run("gpuslice-load", env=dict(entry.split("=", 1) for entry in inherited))
    assert late.returncode != 0 and "start the job again in a new slice" in late.stderr


def test_ls_all_remembers_peaks_and_refusals_across_agents(machine):
    box = machine()
    job = hold(box, "--memory 2G --name trial --mode isolated").init()
    job.free(job.alloc(GiB))
    assert [job.try_alloc(3 * GiB) for _ in range(2)] == [2, 2]
    job.exit()
    assert not slices(box)
    box.run("timeout", "--signal=INT", "1", "gpusliced")  # It replaces the one started on demand.
    (grant,) = slices(box, "--all")["trial"]["gpus"]
    assert (grant["memory_peak"], grant["refusals"]) == (GiB + CONTEXT, 2)
    assert "1.3 GiB  2" in box.run("gpuslice", "ls", "--all").stdout


def test_an_agent_in_a_container_counts_its_jobs_once(machine):
    require_root()
    box = machine(pid_offset=5_000_000, context_time="100ms")
    script = """
        for i in 1 2 3; do
            gpuslice run --memory 4G -- gpuslice-load --memory 3G --duration 99s >&2 &
        done
        read go; gpuslice run --memory 3500M -- echo fits"""
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script]
    shell = box.popen(*container, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    wait_until(lambda: box.held() > 9 * GiB + 3 * CONTEXT, "the jobs to allocate")
    assert gpu(box)["memory_unmanaged"] == 0
    assert shell.communicate("\n", 30)[0] == "fits\n"


@pytest.mark.parametrize("fault", ["gpu_lost", "nvml_hangs"])
def test_a_gpu_that_stops_answering_is_left_out_until_it_is_back(machine, fault):
    box = machine(gpus="2x16GiB")
    ls(box)
    box.set(f"{fault}.0=1")
    assert [entry["healthy"] for entry in ls(box)["gpus"]] == [False, True]
    assert hold(box).uuids() == box.uuids()[1:]
    assert "GPU 0 is unhealthy" in refusal(run(box, "--gpu 0"))
    box.set(f"{fault}.0=0")
    assert run(box, "--gpu 0 --wait=30s").returncode == 0


def test_a_gpu_that_was_lost_before_the_agent_started_is_not_passed_over_in_silence(machine):
    box = machine(gpus="2x16GiB")
    lost = box.uuids()[1]
    hold(box, "--gpu 1 --name a")
    box.set("gpu_lost.1=1")
    kill(agent_pid(box))
    assert slices(box)["a"]["warnings"] == [f"its {lost} is no longer there"]
    assert ls(box)["missing_gpus"] == [1]
    for command in ("ls", "top"):
        assert "GPU 1: it was lost" in box.run("gpuslice", command).stdout
    assert "\ngpuslice_gpus_missing 1\n" in box.run("gpuslice", "metrics").stdout
    box.set("gpu_lost.1=0")
    assert "it started without GPU 1" in box.run("gpuslice", "doctor").stdout
    box.run("gpuslice", "stop", "a", check=True)


def test_a_gpu_that_hangs_at_the_agents_start_joins_when_it_answers(machine):
    box = machine("nvml_hangs.1=1", gpus="2x16GiB")
    assert run(box, "--memory 1G --mode isolated").returncode == 0
    assert ls(box)["missing_gpus"] == [1]
    box.set("nvml_hangs.1=0")
    wait_until(lambda: not ls(box)["missing_gpus"], "the GPU to join")
    assert hold(box, "--gpu 1").uuids() == box.uuids()[1:]


def test_an_xid_names_its_jobs_and_passes_but_a_programs_own_is_ignored(machine):
    box = machine(gpus="2x16GiB")
    job = hold(box, "--name hit --memory 1G --gpu 1 --mode isolated")

    def raise_xids():  # again and again, since the agent subscribes in the background
        box.set("xid.0=31", "xid.1=48")
        return not gpu(box, 1)["healthy"]

    wait_until(raise_xids, "the Xid to be noticed")
    assert gpu(box, 0)["healthy"]
    assert "Xid error 48" in slices(box)["hit"]["warnings"][0]
    job.process.send_signal(signal.SIGKILL)
    assert run(box, "--gpu 1 --wait=40s").returncode == 0


def test_a_whole_gpu_or_a_share_is_never_made_of_an_outsiders_scraps(machine):
    box = machine()
    box.job().init().alloc(15 * GiB)
    for size in ("", "--share 1/4"):
        assert "15.29 GiB held by programs outside gpuslice" in refusal(run(box, size))
    assert run(box, "--memory 400M").returncode == 0


def test_a_gpu_is_used_as_its_compute_mode_allows(machine):
    box = machine("compute_mode.0=prohibited", "compute_mode.1=exclusive_process", gpus="2x16GiB")
    assert hold(box, "--memory 1G --mode isolated").init().uuids() == box.uuids()[1:]
    message = refusal(run(box, "--memory 1G"))
    assert "PROHIBITED" in message and "GPU 1 is in exclusive mode, and in use" in message


def test_a_gpu_that_is_slow_to_drain_does_not_hold_up_a_job_that_has_another(machine):
    box = machine(gpus="2x16GiB", exit_delay="600s")
    run(box, "--memory 15G", "gpuslice-load", "--memory=8G", "--kernels=0", check=True)
    assert hold(box, "--memory 15G").uuids() == box.uuids()[1:]


def test_an_outsider_that_cannot_be_seen_is_counted_while_jobs_come_and_go(machine):
    box = machine(pid_offset=5_000_000)
    ls(box)
    box.job().init().alloc(10 * GiB)

    def counted_after_another_job():
        run(box, "--memory 1G --mode isolated", "gpuslice-load", "--kernels=1", check=True)
        return gpu(box)["memory_unmanaged"] >= 10 * GiB

    wait_until(counted_after_another_job, "the outsider to be counted")


def test_an_agent_whose_socket_is_removed_listens_again(machine):
    box = machine()
    hold(box, "--memory 1G --name a")
    before = agent_pid(box)
    (box.state_dir / "agent.sock").unlink()
    assert list(slices(box)) == ["a"] and agent_pid(box) == before


def test_the_agent_does_not_keep_its_first_callers_cpu_affinity(machine):
    box = machine()
    box.run("taskset", "-c", min(os.sched_getaffinity(0)), "gpuslice", "ls", check=True)
    assert os.sched_getaffinity(agent_pid(box)) >= os.sched_getaffinity(0)


def test_the_time_that_an_unpaced_job_uses_comes_from_nvml_but_not_under_mps(machine):
    box = machine(gpus="2x16GiB", pid_offset=5_000_000)
    for name, size in (("whole", ""), ("mps", "--share 1/2")):
        job = hold(box, f"--name {name} {size}").init()
        job.launch(job.kernel(), 60_000_000_000)
    wait_until(lambda: slices(box)["whole"]["gpus"][0].get("compute_used", 0) > 90, "the figure")
    assert "compute_used" not in slices(box)["mps"]["gpus"][0]
