"""`gpuslice run` hands over to its command as if it were not there, or says why it cannot."""

import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest
from support import BIN, LIB, NOBODY, GiB, MiB, require_root, wait_until
from support.agent import gpu, hold, ls, refusal, run, slices
from support.host import PYTHON

QUOTA = LIB / "libgpuslice-quota.so"


def test_arguments_stdio_and_status_pass_through(machine):
    box = machine()
    words = ["[a,b]", "", "--memory", "two words", "--", "--wait", "é"]
    script = 'printf "<%s>" "$@"; cat; echo err >&2; exit 42'
    result = run(box, "--share 1/4", "sh", "-c", script, "sh", *words, input="in")
    assert result.stdout == "".join(f"<{word}>" for word in words) + "in"
    assert (result.stderr, result.returncode) == ("err\n", 42)


def test_the_dashes_are_optional(machine):
    result = machine().run("gpuslice", "run", "--memory", "1G", "echo", "--name", "x")
    assert result.stdout == "--name x\n"


def test_a_death_by_signal_is_one(machine):
    assert run(machine(), "", "sh", "-c", "kill -QUIT $$").returncode == -signal.SIGQUIT


def test_the_command_inherits_what_it_would_without_gpuslice(machine):
    box = machine()
    reports = [["grep", "-E", "^(Sig(Blk|Ign)|Umask)", "/proc/self/status"]]
    reports += [["ls", "/proc/self/fd"], ["cat", "/proc/self/limits"], ["pwd"]]

    def odd_parent():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.umask(0o277)

    with open(os.devnull) as extra:
        how = {"preexec_fn": odd_parent, "pass_fds": [extra.fileno()], "cwd": "/usr"}
        for report in reports:
            bare = box.run(*report, **how)
            assert run(box, "--share 1/4", *report, **how).stdout == bare.stdout != ""


def test_the_terminal_and_job_control_reach_the_command(machine):
    box = machine()
    ours, theirs = pty.openpty()
    command = "gpuslice run --share 1/4 -- sh -c 'test -t 0 && echo tty-$((1+1)) && exec sleep 99'"
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    box.popen("setsid", "--ctty", "bash", "--norc", "-i", env={"HISTFILE": "/dev/null"}, **terminal)

    def type_and_expect(keys, text):
        os.write(ours, keys.encode())
        seen = b""
        while text.encode() not in seen:
            seen += os.read(ours, 4096)

    type_and_expect(command + "\n", "tty-2")
    type_and_expect("\x1a", "Stopped")
    (job,) = slices(box).values()
    type_and_expect("fg\n", "sleep 99")
    stat = f"/proc/{job['pids'][0]}/stat"
    wait_until(lambda: ") S " in box.run("cat", stat).stdout, "the job to continue")
    os.write(ours, b"\x03")
    wait_until(lambda: not slices(box), "Ctrl-C to end the job")
    type_and_expect("echo status-$?\n", "status-130")
    os.close(ours)
    os.close(theirs)


def test_an_existing_preload_is_kept(machine):
    result = run(machine(), "", "printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"})
    assert result.stdout == f"libm.so.6:{QUOTA}\n"


def test_commands_that_cannot_run_exit_as_in_a_shell(machine, tmp_path):
    box = machine()
    (tmp_path / "plain").write_text("echo hello\n")
    assert run(box, "", "no-such-command").returncode == 127
    assert run(box, "", tmp_path / "missing").returncode == 127
    assert run(box, "", tmp_path / "plain").returncode == 126
    assert run(box, "", "plain", env={"PATH": f"{tmp_path}:{box.env['PATH']}"}).returncode == 126
    assert run(box, "", tmp_path).returncode == 126
    (tmp_path / "plain").chmod(0o755)
    assert run(box, "", tmp_path / "plain").stdout == "hello\n"
    assert not slices(box)


BAD_REQUESTS = {
    "--memory 0G": "is zero",
    "--memory 0": "is zero",
    "--memory -1G": "is negative",
    "--memory=-1G": "is negative",
    "--memory=": "needs a value",
    "--name": "--name needs a value",
    "--name --share=1/4": "--name needs a value",
    "--memory 4096": "has no unit; write a size above zero in K, M, G or T",
    "--memory 4X": "unknown unit",
    "--memory 17G": "larger than any GPU",
    "--memory 17G --wait": "larger than any GPU",
    "--memory 99999999999T": "larger than any GPU",
    "--share 0": "not a fraction",
    "--share 5/4": "not a fraction",
    "--share 1/0": "not a fraction",
    "--share 1/4 --memory 1G": "--share sets memory and compute together",
    "--compute 25": "--compute needs --memory",
    "--memory 1G --compute 101": "from 1 to 100",
    "--gpu 7": "there is no GPU '7'; 'gpuslice ls'",
    "--gpu GPU-nothing": "there is no GPU",
    "--gpu GPU-": "more than one GPU",
    "--gpu 0,0": "twice",
    "--gpu 0,": "there is no GPU ''",
    "--gpus 3": "this machine has 2",
    "--gpus 0": "not a count",
    "--gpus 1 --gpu 0": "cannot be used together",
    "--mode fast": "use auto, overlap or isolated",
    "--memory 1G --burst": "--burst needs a share",
    "--share 1/4 --burst --mode overlap": "mode overlap cannot burst",
    "--memory 1G --name taken": "the name 'taken' is in use",
    "--gpu 0 --memory 13G": "no room for 13 GiB: GPU 0 has 11.",
    "--wait=soon": "not a length of time",
    "--memroy 1G": "see 'gpuslice run --help'",
}


def test_bad_requests_are_refused_by_name_and_leave_nothing_granted(machine):
    box = machine(gpus="2x16GiB")
    hold(box, "--name taken --memory 4G --gpu 0")
    for options, cause in BAD_REQUESTS.items():
        assert cause in refusal(run(box, options)), options
    assert "no command" in refusal(box.run("gpuslice", "run", "--share", "1/4"))
    assert [entry["memory_granted"] for entry in ls(box)["gpus"]] == [4 * GiB, 0]


def test_with_no_driver_the_message_points_to_the_simulator(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()  # Hides a real one.
    env = {"GPUSLICE_STATE_DIR": str(tmp_path / "state"), "LD_LIBRARY_PATH": str(tmp_path)}
    command = [BIN / "gpuslice", "run", "--", "/bin/true"]
    message = refusal(subprocess.run(command, env=env, capture_output=True, text=True))
    assert "no NVIDIA driver" in message and "gpuslice-sim" in message


def test_a_driver_that_failed_is_tried_again(machine):
    box = machine(nvml_init_failures=2)
    assert "driver does not work" in refusal(run(box, ""))
    assert run(box, "").returncode == 0


def test_overlap_without_mps_is_refused_and_auto_says_why_it_is_isolated(machine):
    box = machine(mps_absent=1)
    assert "nvidia-cuda-mps-control" in refusal(run(box, "--share 1/4 --mode overlap"))
    hold(box, "--share 1/4 --name a")
    assert slices(box)["a"]["mode"] == "isolated"
    assert "nvidia-cuda-mps-control" in box.run("gpuslice", "ls").stdout


def copy_prefix(prefix):
    for name in ("bin/gpuslice", "bin/gpusliced", "lib/libgpuslice-quota.so"):
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(BIN.parent / name, prefix / name)
    return prefix / "bin/gpuslice", prefix / "lib" / QUOTA.name


@pytest.mark.parametrize(
    "spoil",
    [os.remove, lambda path: path.chmod(0), lambda path: os.truncate(path, 5000)],
    ids=["missing", "unreadable", "truncated"],
)
def test_a_job_never_starts_without_its_quota_library(machine, tmp_path, spoil):
    box = machine()
    program, library = copy_prefix(tmp_path)
    spoil(library)
    assert str(library) in refusal(box.run(program, "run", "--", "echo", "ran"))
    assert not slices(box, "--all")


@pytest.mark.parametrize("command", ["run --wait touch ran", "batch lines"])
def test_nor_if_the_library_is_removed_while_it_waits(machine, tmp_path, command):
    box = machine()
    program, library = copy_prefix(tmp_path)
    (tmp_path / "lines").write_text("touch ran")
    neighbour = hold(box)
    waiter = box.popen(program, *command.split(), cwd=tmp_path, stderr=subprocess.PIPE)
    assert "waiting" in waiter.stderr.readline()
    library.unlink()
    neighbour.exit()
    assert f"cannot load the quota library {library}" in waiter.communicate(timeout=60)[1]
    assert (waiter.returncode, (tmp_path / "ran").exists()) == (125, False)


def test_closed_streams_stay_closed_and_nothing_is_written_in_their_place(machine):
    box = machine()
    neighbour = hold(box)
    job = "test ! -e /proc/self/fd/0 -a ! -e /proc/self/fd/2"
    waiter = box.popen("sh", "-c", f"exec gpuslice run --wait {job} <&- 2>&-")
    (request,) = wait_until(lambda: ls(box)["queue"])
    assert not any(os.readlink(f"/proc/{waiter.pid}/fd/{n}").startswith("socket") for n in (0, 2))
    assert [entry["since"] for entry in ls(box)["queue"]] == [request["since"]]
    neighbour.exit()
    assert waiter.wait(60) == 0


def test_limits_hold_from_a_prefix_that_ld_preload_cannot_spell(machine, tmp_path):
    box = machine()
    program, _ = copy_prefix(tmp_path / "my apps:v2")
    assert box.job(program, "run", "--memory", "2G", "--").init().meminfo()[1] == 2 * GiB


def test_a_long_state_directory_costs_only_mps(machine):
    box = machine()
    env = {"GPUSLICE_STATE_DIR": box.state_dir / ("d" * 120)}
    assert hold(box, "--memory 2G", env=env).init().meminfo()[1] == 2 * GiB
    assert "too long" in ls(box, env=env)["slices"][0]["mode_reason"]


def test_a_state_directory_that_others_can_write_is_refused(machine, tmp_path):
    tmp_path.chmod(0o777)
    message = refusal(run(machine(), "", env={"GPUSLICE_STATE_DIR": tmp_path}))
    assert "can be written by other users" in message


def test_slices_do_not_nest(machine):
    box = machine(gpus="2x16GiB")
    for inner in ([], ["env", "-u", "GPUSLICE_SLICE", "-u", "LD_PRELOAD"]):
        assert "do not nest" in refusal(run(box, "--memory 1G", *inner, "gpuslice", "run", "true"))


def test_names_and_commands_stay_plain_text(machine):
    box = machine()
    name = "a\x1b[2J\n\udcff"
    job = box.popen("gpuslice", "run", "--name", name, "--", "sh", "-c", "sleep 99 #\x1b]0;\a")
    wait_until(lambda: slices(box), "the job")
    assert list(slices(box)) == ["a\\x1b[2J\\x0a\N{REPLACEMENT CHARACTER}"]
    shown = box.run("gpuslice", "ls").stdout + (box.state_dir / "agent.log").read_text()
    assert shown.replace("\n", "").isprintable()
    box.run("gpuslice", "stop", name, check=True)
    assert job.wait(30) == -signal.SIGTERM


def test_a_user_needs_neither_root_nor_configuration(machine):
    require_root()
    box = machine(uid=NOBODY)
    job = hold(box, "--share 1/4 --name mine").init()
    assert job.try_alloc(5 * GiB) == 2
    assert run(box, "--share 1/4", "gpuslice-load", "--memory", "1G").returncode == 0
    assert slices(box)["mine"]["mode"] == "overlap"
    assert box.state_dir.stat().st_uid == NOBODY


NVIDIA_JOB = """
import pynvml
from cuda.bindings import driver as cu

cu.cuInit(0)
cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
print(cu.cuDeviceGetCount()[1], pynvml.nvmlDeviceGetCount(), pynvml.nvmlDeviceGetUUID(gpu))
print(cu.cuMemAlloc(1 << 30)[0].name, cu.cuMemAlloc(3 << 30)[0].name)
for version in (None, pynvml.nvmlMemory_v2):
    memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, version)
    print(memory.free, memory.total)
print(*cu.cuMemGetInfo()[1:], cu.cuDeviceTotalMem(0)[1])
"""


@pytest.mark.parametrize("mode", ["overlap", "isolated"])
def test_nvidias_python_bindings_see_a_smaller_gpu(machine, mode):
    box = machine(gpus="2x16GiB", cuda_order="reversed")
    hold(box, f"--memory 8G --gpu 1 --mode {mode}").init().alloc(7 * GiB)
    result = run(box, f"--memory 4G --gpu 1 --mode {mode}", sys.executable, "-c", NVIDIA_JOB)
    free, total = 3 * GiB - 300 * MiB, 4 * GiB
    assert result.stdout.splitlines() == [
        f"1 1 {box.uuids()[1]}",
        "CUDA_SUCCESS CUDA_ERROR_OUT_OF_MEMORY",
        f"{free} {total}",
        f"{free} {total}",
        f"{free} {total} {total}",
    ], result.stderr


def test_many_jobs_at_once_share_one_agent_and_one_daemon(machine):
    box = machine()
    script = "import sys; print('in', flush=True); sys.stdin.read()"
    command = ["gpuslice", "run", "--share", "1/16", "--", PYTHON, "-S", "-c", script]
    jobs = [box.popen(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(16)]
    assert [job.stdout.readline() for job in jobs] == ["in\n"] * 16
    sizes = {(s["mode"], s["gpus"][0]["memory_limit"]) for s in slices(box).values()}
    assert sizes == {("overlap", gpu(box)["memory_usable"] // 16 // MiB * MiB)}
    log = (box.state_dir / "agent.log").read_text()
    assert (log.count("serving"), log.count("MPS on GPU 0: starting")) == (1, 1)
