"""gpuslice selftest passes on a sound machine, and each check fails on one that is broken."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from support import BIN, BUILD, LIB, NOBODY, GiB, require_root, wait_until
from support.agent import Agent, hold, ls, on_gpu, run, slices

CHECKS = ["cap", "view", "time-shares", "suspend", "mps", "sm-shares", "throughput", "stop"]


def selftest(box, only, program="gpuslice", **how):
    """The exit status, the checks by name, and the report on the GPU."""
    options = ["--json", "--duration", "1s", *(["--only", *only.split()] if only else [])]
    result = box.run(program, "selftest", *options, timeout=150, **how)
    assert result.stdout, result.stderr
    (gpu,) = json.loads(result.stdout)["gpus"]
    return result.returncode, {check["name"]: check for check in gpu["checks"]}, gpu


def verdicts(checks):
    return {name: check["verdict"] for name, check in checks.items()}


def copy_prefix(prefix, quota_library):
    for directory in ("bin", "lib"):
        (prefix / directory).mkdir()
    for program in ("gpuslice", "gpusliced", "gpuslice-load"):
        shutil.copy(BIN / program, prefix / "bin")
    shutil.copy(quota_library, prefix / "lib/libgpuslice-quota.so")
    return prefix / "bin/gpuslice"


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    return copy_prefix(tmp_path_factory.mktemp("prefix"), BUILD / "tests/libbroken_quota.so")


def test_a_sound_machine_passes_and_is_left_empty(machine):
    box = machine()
    status, checks, gpu = selftest(box, "")
    assert checks.pop("driver-cap")["detail"] == "gpuslice.driverCap is off"
    assert list(checks) == CHECKS
    for check in checks.values():
        assert check["verdict"] == "pass" or "CPUs are overloaded" in check["detail"], check
    assert status == (3 if "skip" in verdicts(checks).values() else 0)
    assert set(checks["time-shares"]["figures"]) == {"share_of_25", "share_of_50"}
    figures = checks["throughput"]["figures"]
    ratio = figures["kernels_a_second_overlap"] / figures["kernels_a_second_isolated"]
    assert figures["gain"] == pytest.approx(ratio)
    assert (gpu["uuid"], gpu["memory_total"]) == (box.uuids()[0], 16 * GiB)
    assert ls(box)["slices"] == on_gpu(box, "program") == on_gpu(box, "mps_client") == []


@pytest.mark.parametrize(
    ("check", "breakage", "detail"),
    [
        ("cap", None, "two processes each got over half of a 2 GiB slice"),
        ("view", None, "in a 2 GiB slice, CUDA shows 15."),
        ("time-shares", None, "jobs granted 25% and 50% of the time got"),
        ("mps", "no-mps", "the job ran, but no MPS server lists it"),
        ("sm-shares", "no-percentage", "a job granted 25% of 108 SMs has 108"),
        ("throughput", "no-mps", "taking turns"),
        ("stop", "no-drain", "go on after its neighbour was stopped"),
    ],
)
def test_a_check_fails_when_its_mechanism_is_broken(machine, broken, check, breakage, detail):
    box = machine(mps_kill_wedges=check == "stop")
    status, checks, _ = selftest(box, check, broken, env={"BREAKAGE": breakage})
    assert (status, verdicts(checks)) == (1, {check: "fail"})
    assert detail in checks[check]["detail"]
    wait_until(lambda: not ls(box)["slices"], "its slices to go")


def test_the_round_trip_fails_if_the_bytes_change_and_is_skipped_on_an_old_driver(machine):
    box = machine(restore_loses_contents=1)
    status, checks, _ = selftest(box, "suspend")
    assert status == 1
    assert "the memory has changed" in checks["suspend"]["detail"]
    box.set(driver_version=12040)
    status, checks, _ = selftest(box, "suspend")
    assert (status, verdicts(checks)) == (3, {"suspend": "skip"})


@pytest.mark.parametrize("context", ["500MiB", "700MiB"])
def test_the_cap_is_proved_where_a_second_context_barely_fits_or_does_not(machine, context):
    status, checks, _ = selftest(machine(context_memory=context, module_memory="16MiB"), "cap")
    assert status == 0, checks
    second, first = checks["cap"]["programs"]
    assert (second["status"], first["status"]) == (1, None)


def test_the_view_fails_if_only_nvml_is_wrong(machine, tmp_path):
    wrapper = copy_prefix(tmp_path, LIB / "libgpuslice-quota.so")  # It is what asks NVML.
    wrapper.rename(tmp_path / "bin/real")
    wrapper.write_text(f'#!/bin/sh\nLD_PRELOAD= exec {tmp_path}/bin/real "$@"\n')
    wrapper.chmod(0o755)
    status, checks, _ = selftest(machine(), "view", wrapper)
    assert status == 1
    assert "NVML shows: GPU-" in checks["view"]["detail"]


def test_the_report_has_mps_replies_word_for_word(machine):
    box = machine(mps_status="labelled", mps_unknown_command="named")
    _, checks, gpu = selftest(box, "mps")
    replies = {reply["command"]: reply for reply in gpu["mps_replies"]}
    (server,) = (process["pid"] for process in on_gpu(box, "mps_server"))
    assert checks["mps"]["detail"] == f"MPS server {server} lists the job as a client"
    env = {"CUDA_MPS_PIPE_DIRECTORY": ls(box)["gpus"][0]["mps"]["pipe_directory"]}
    for question in ("get_server_list", f"get_server_status {server}", "get_nothing"):

        def answered(question=question):
            result = box.run("nvidia-cuda-mps-control", input=question, env=env)
            return result.stdout and result  # One that is dropped may exit 0 all the same.

        assert replies[question]["stdout"] == wait_until(answered).stdout


@pytest.mark.parametrize("fault", ["mps_absent=1", "mps_server_crashes=1", "mps_fallback=1"])
def test_without_mps_that_check_fails_and_the_others_do_what_they_can(machine, fault):
    status, checks, _ = selftest(machine(fault), "mps,sm-shares,throughput,stop")
    expected = {"mps": "fail", "sm-shares": "skip", "throughput": "skip", "stop": "pass"}
    assert (status, verdicts(checks)) == (1, expected)
    assert "MPS" in checks["mps"]["detail"]
    assert "in mode isolated" in checks["stop"]["detail"]


def test_a_full_gpu_proves_nothing_and_says_so(machine):
    box = machine()
    hold(box)
    result = box.run("gpuslice", "selftest")
    assert result.returncode == 3
    assert "0 passed, 0 failed, 9 skipped" in result.stdout
    assert "skip  cap          no room" in result.stdout


def test_other_jobs_are_not_put_at_risk(machine):
    box = machine()
    hold(box, "--name mine --memory 2G --mode overlap").init()
    status, checks, _ = selftest(box, "mps,stop")
    assert (status, verdicts(checks)) == (3, {"mps": "pass", "stop": "skip"})
    assert list(slices(box)) == ["mine"]


def test_it_chooses_the_emptiest_gpu_that_it_may_use(machine):
    box = machine(gpus="3x16GiB")
    uuids = box.uuids()
    hold(box, "--gpu 0 --memory 1G --mode isolated")
    assert selftest(box, "view")[2]["index"] == 1
    assert selftest(box, "view", env={"CUDA_VISIBLE_DEVICES": uuids[2]})[2]["index"] == 2
    assert selftest(box, f"view --gpu {uuids[0][4:12]}")[2]["index"] == 0


@pytest.mark.parametrize("config", ["{}", "{mps: {multiUser: true}}"])
def test_it_works_for_a_user_of_a_system_agent(machine, tmp_path, config):
    require_root()
    box = machine()
    Agent(box, tmp_path, f"gpuslice: {config}")
    status, checks, gpu = selftest(box, "cap,view,mps,stop", uid=NOBODY)
    assert status == 0, checks
    assert gpu["mps_replies"][1]["stdout"].strip().isdigit()


def test_ctrl_c_ends_its_jobs(machine):
    box = machine()
    command = "gpuslice selftest --only throughput --duration 10m"
    process = box.popen(*command.split(), stdout=subprocess.PIPE, start_new_session=True)
    wait_until(lambda: len(on_gpu(box, "mps_client")) == 4)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT
    assert ls(box)["slices"] == on_gpu(box, "mps_client") == []


def test_what_it_cannot_do_is_explained(machine):
    box = machine()
    for arguments, cause in {
        "--only caps": "no check named 'caps'; choose from cap, driver-cap",
        "--gpu 7": "there is no GPU '7'",
        "--duration 10ms": "--duration: '10ms' is not from 1s to 1h",
    }.items():
        result = box.run("gpuslice", "selftest", *arguments.split())
        assert (result.returncode, result.stdout) == (125, "")
        assert cause in result.stderr
    assert "do not nest" in run(box, "--memory 1G", "gpuslice", "selftest").stderr
