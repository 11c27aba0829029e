"""Each finding of `gpuslice doctor`."""

import shutil
import signal

import pytest
from doctor.report import assert_finds, assert_well, findings
from support import NOBODY, public_build, require_root, wait_until
from support.agent import Agent


def doctor(sim, *prefix, **options):
    return sim.run(*prefix, public_build() / "bin/gpuslice", "doctor", **options)


@pytest.fixture
def prefix(tmp_path):
    """An installation to damage."""
    for part in ("bin/gpuslice", "bin/gpusliced", "lib/libgpuslice-quota.so"):
        (tmp_path / part).parent.mkdir(exist_ok=True)
        shutil.copy(public_build() / part, tmp_path / part)
    return tmp_path


def test_a_sound_machine_passes_and_is_left_as_it_was(machine):
    sim = machine(gpus="2x16GiB")
    result = doctor(sim)
    assert_well(result)
    topics = {one.split(":")[0] for one in findings(result, "ok")}
    assert topics == {"paths", "permissions", "driver", "agent", "MPS", "compute mode", "limits"}
    assert "2 GPUs, CUDA 13.2" in result.stdout
    assert list(sim.state_dir.iterdir()) == []
    assert sim.inspect()["gpus"][0]["memory_peak"] == 0


def test_a_gpu_with_no_compute_modes_is_sound(machine):
    assert_well(doctor(machine(nvml_compute_mode="not_supported")))


@pytest.mark.parametrize(
    ("knob", "level", "texts"),
    [
        ("nvml_init_failures=9", "problem", ["driver does not work", "nvidia-smi"]),
        ("driver_version=11040", "warning", ["before CUDA 11.7", "driver 515"]),
        ("mps_absent=1", "warning", ["MPS is not installed", "take turns", "nvidia-compute-utils"]),
        ("compute_mode.1=prohibited", "problem", ["GPU 1 is PROHIBITED", "-i 1 -c DEFAULT"]),
        ("compute_mode.1=exclusive_process", "problem", ["GPU 1 is exclusive", "-i 1 -c DEFAULT"]),
        ("nvml_compute_mode.1=no_permission", "problem", ["GPU 1: cannot read", "device nodes"]),
        ("gpu_lost.1=1", "problem", ["GPU 1 is lost", "dmesg"]),
    ],
)
def test_a_fault_of_the_machine_is_named_with_its_fix(machine, knob, level, texts):
    assert_finds(doctor(machine(knob, gpus="2x16GiB")), level, *texts)


def test_a_driver_that_hangs_does_not_hang_the_doctor(machine):
    report = doctor(machine("nvml_hangs=1"), timeout=120)  # It allows for a cold start.
    assert_finds(report, "problem", "does not answer", "reboot")


@pytest.mark.parametrize(
    ("library", "texts"),
    [
        ("libnvidia-ml.so.1", ["no NVIDIA driver was found", "install NVIDIA's driver"]),
        ("libcuda.so.1", ["CUDA does not start", "nvidia-modprobe"]),
    ],
)
def test_a_driver_library_that_cannot_be_loaded(machine, library, texts):
    sim = machine()
    (sim.directory / library).write_text("damaged")
    assert_finds(doctor(sim), "problem", *texts)


def test_a_variable_that_hides_every_gpu(machine):
    result = doctor(machine(), env={"CUDA_VISIBLE_DEVICES": "7"})
    assert_finds(result, "problem", "hides every GPU", "unset")


@pytest.mark.parametrize("part", ["bin/gpusliced", "lib/libgpuslice-quota.so"])
def test_a_missing_part_of_the_installation(machine, prefix, part):
    (prefix / part).unlink()
    assert_finds(machine().run(prefix / "bin/gpuslice", "doctor"), "problem", part, "reinstall")


def test_an_installation_that_other_users_cannot_reach(machine, prefix):
    require_root()
    prefix.chmod(0o700)
    result = machine().run(prefix / "bin/gpuslice", "doctor")
    assert_finds(result, "warning", "other users cannot load", "chmod o+rX")


def test_device_files_that_the_user_cannot_open(machine):
    require_root()
    own_dev = (
        "mount -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3;"
        "install -m 660 /dev/null /dev/nvidia0; install -m 666 /dev/null /dev/nvidiactl;"
        f'exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@"'
    )
    result = doctor(machine(), "unshare", "--mount", "sh", "-ec", own_dev, "sh")
    assert_finds(result, "problem", "cannot open /dev/nvidia0\n", "join the group")


def test_a_state_directory_that_cannot_be_used(machine):
    sim = machine()
    sim.state_dir.chmod(0o777)
    assert_finds(doctor(sim), "problem", "written by other users", "GPUSLICE_STATE_DIR")
    result = doctor(sim, env={"GPUSLICE_STATE_DIR": "/dev/null/state"})
    assert_finds(result, "problem", "cannot write in /dev/null", "GPUSLICE_STATE_DIR")


def test_a_state_directory_that_is_too_long_for_mps(machine):
    sim = machine()
    result = doctor(sim, env={"GPUSLICE_STATE_DIR": sim.state_dir / ("x" * 60)})
    assert_finds(result, "warning", "take turns", "GPUSLICE_STATE_DIR to a shorter path")


def test_being_inside_a_slice(machine):
    result = doctor(machine(), "gpuslice", "run", "--memory=1G", "--")
    assert_finds(result, "problem", "in a slice already", "outside")


def test_a_system_agent_that_is_not_running(machine):
    require_root()
    sim = machine()
    assert_finds(doctor(sim, uid=NOBODY), "problem", "no agent is running", "systemctl start")


def test_an_agent_that_does_not_answer(machine, tmp_path):
    sim = machine()
    Agent(sim, tmp_path).process.send_signal(signal.SIGSTOP)
    assert_finds(doctor(sim), "problem", "does not answer", "restart it")


def test_a_configuration_that_the_agent_has_rejected(machine, tmp_path):
    sim = machine()
    Agent(sim, tmp_path).reconfigure("gpuslice: {mode: sideways}")
    wait_until(lambda: doctor(sim).returncode, "the agent to read it")
    assert_finds(doctor(sim), "problem", "sideways", "correct the file")


def test_a_gpu_that_the_agent_holds_back(machine, tmp_path):
    sim = machine()
    Agent(sim, tmp_path).wait_until_ready()
    sim.set(xid=79)
    wait_until(lambda: "Xid" in sim.run("gpuslice", "ls", "--json").stdout, "the Xid error")
    assert_finds(doctor(sim), "problem", "grants nothing on GPU 0", "Xid error 79", "dmesg")


def test_mps_that_fails_under_the_agent(machine):
    sim = machine(mps_server_crashes=1)
    sim.run("gpuslice", "run", "--share=1/2", "--mode=overlap", "--", "true")
    assert_finds(doctor(sim), "problem", "MPS: it fails on GPU 0", "read its logs")


def test_somebody_elses_mps_daemon(machine):
    sim = machine()
    pipe = {"CUDA_MPS_PIPE_DIRECTORY": sim.directory / "tmp/theirs"}
    sim.run("gpuslice", "mps", "start", env=pipe, check=True)
    assert_finds(doctor(sim, env=pipe), "warning", "another daemon", "mps stop --pipe-dir")


def test_the_exclusive_mode_that_the_agent_has_set_is_no_problem(machine, tmp_path):
    require_root()
    sim = machine()
    Agent(sim, tmp_path, "gpuslice: {mps: {exclusive: true, keepUp: true}}").wait_until_ready()
    assert sim.inspect()["gpus"][0]["compute_mode"] == "exclusive_process"
    assert_well(doctor(sim))
