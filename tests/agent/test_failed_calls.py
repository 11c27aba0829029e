"""Each system call that the agent makes fails once, by strace, and no job is the worse for it.

One trial makes the Nth call of one kind fail, in each of the agent's threads, while a job goes
through its life beside another that must keep its slice. N rises until no thread gets that far.
"""

import contextlib
import itertools
import re
import shutil
import signal
import subprocess

import pytest
from support import GiB, require, wait_until
from support.agent import agent_pid, call, hold, is_alive, kill, run, slices

# Each is an error that the call's manual page gives for a shortage.
ERRORS = {
    "ENOMEM": """bind chmod connect epoll_ctl fchmod fcntl flock fstat getdents64 getsockopt listen
        lstat mmap mprotect newfstatat poll ppoll pread64 read readlink recvfrom recvmsg rmdir
        sendto stat statx unlink unlinkat access faccessat2 ioctl chdir memfd_create socketpair""",
    "EMFILE": "accept4 dup2 epoll_create1 eventfd2 openat pidfd_open pipe2 socket timerfd_create",
    "ENOSPC": "fallocate fdatasync ftruncate mkdir pwrite64 rename write",
    "EAGAIN": "clone clone3",
}
ERROR_OF = {name: error for error, names in ERRORS.items() for name in names.split()}
# No shortage makes these fail, or the C library falls back on a call above.
SURE = """arch_prctl brk clock_gettime clock_nanosleep close epoll_wait execve exit exit_group futex
    getcwd getegid geteuid getgid getpid getpriority getrandom gettid getuid lseek madvise munmap
    pidfd_send_signal prlimit64 restart_syscall rseq rt_sigaction rt_sigprocmask rt_sigreturn
    sched_getaffinity sched_yield set_robust_list set_tid_address timerfd_settime umask uname
    close_range fchown setsid wait4"""


@pytest.fixture
def box(machine, mode):
    require(shutil.which("strace"), "needs strace")
    box = machine()
    box.small = ["--mode", mode, "--memory=2G"]
    box.bystander = hold(box, f"--mode {mode} --memory 12G --name bystander").init()
    return box


def strace(log, name=None, nth=None):
    command = ["strace", "--detach-on=execve", f"--output={log}"]
    if name != "epoll_ctl":  # Other threads only modify an entry, which takes no memory.
        command.append("--follow-forks")
    if name:
        command += [f"--trace=umask,{name}", f"--inject={name}:error={ERROR_OF[name]}:when={nth}"]
    return command


def positions():
    """Only the walk over /proc makes over 60 of a kind: the same few again for each process."""
    return itertools.chain(range(1, 61), itertools.count(61, 23))


def each_fault(trial, log):
    """Runs `trial(strace)` unharmed, to learn which calls it makes, and then once for each call."""
    trial(strace(log))
    made = set(re.findall(r"^\d+ +(\w+)\(", log.read_text(), re.MULTILINE))
    assert made - set(ERROR_OF) - set(SURE.split()) == set(), "say how these calls can fail"
    faults = 0
    for name in sorted(made & set(ERROR_OF)):
        for nth in positions():
            try:
                trial(strace(log, name, nth))
            except Exception as error:
                failed = [line for line in log.read_text().splitlines() if "INJECTED" in line]
                raise AssertionError(f"with call {nth} of {name} failing: {failed}") from error
            if "INJECTED" not in log.read_text():
                break
            faults += 1
    return faults


def memory_limits(box):
    return {s["name"]: s["gpus"][0]["memory_limit"] for s in call(box, "query")["slices"]}


def expect_all_is_well(box):
    wait_until(lambda: memory_limits(box) == {"bystander": 12 * GiB}, "the slices to be as before")
    assert call(box, "query")["slices"][0]["pids"] == [box.bystander.pid]
    box.bystander.free(box.bystander.alloc(GiB))
    run(box, " ".join(box.small), check=True)


def succeeds(box, *command):
    """A command that fails must say why."""
    result = box.run("gpuslice", *command, timeout=20)
    assert result.returncode == 0 or result.stderr.startswith("gpuslice: "), result
    return result.returncode == 0


@contextlib.contextmanager
def traced(box, command, pid):
    tracer = box.popen(*command, f"--attach={pid}", stderr=subprocess.PIPE)
    with tracer.stderr:
        require("attached" in tracer.stderr.readline(), "needs leave to trace other processes")
        yield
        tracer.terminate()
        tracer.wait(30)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", ["isolated", "overlap"])
def test_a_failed_call_while_the_agent_serves(box, tmp_path):
    agent = agent_pid(box)

    def trial(command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with traced(box, command, agent):
            job = box.popen(
                "gpuslice", "run", *box.small, "--name=a", "sh", "-c", "echo; read x", **pipes
            )
            was_granted = bool(job.stdout.readline())
            was_resized = was_granted and succeeds(box, "set", "a", "--memory=3G")
            succeeds(box, "ls")
            was_stopped = was_granted and succeeds(box, "stop", "a")
        if was_stopped:
            assert not is_alive(job.pid)
        elif was_granted:
            limit = memory_limits(box).get("a")
            assert limit == (3 if was_resized else 2) * GiB or not is_alive(job.pid)
        complaint = job.communicate("", 30)[1]
        assert was_granted or (job.returncode == 125 and complaint.startswith("gpuslice: "))
        assert agent_pid(box) == agent
        expect_all_is_well(box)

    assert each_fault(trial, tmp_path / "trace") > 50


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", ["isolated"])
def test_a_failed_call_while_the_agent_starts_and_adopts(box, tmp_path):
    log = tmp_path / "trace"

    def is_serving():
        with contextlib.suppress(OSError, ValueError):
            return call(box, "ask_configuration")

    def trial(command):
        # SIGTERM reaches the loop through a pipe, where no shortage fails a read or a write.
        ending = (
            signal.SIGKILL if re.search("inject=(read|write):", str(command)) else signal.SIGTERM
        )
        kill(agent_pid(box))
        tracer = box.popen(*command, "gpusliced", stderr=subprocess.PIPE)
        wait_until(lambda: tracer.poll() is not None or is_serving(), "the agent to serve or exit")
        if tracer.poll() is None:
            assert not succeeds(box, "run", "--mode=isolated", "--memory=12G", "true")
            kill(agent_pid(box), ending)
        said = tracer.communicate(timeout=30)[1]
        if "umask" in log.read_text():  # The agent's first call. The loader's come before it.
            assert said and tracer.returncode in (0, 1, -signal.SIGKILL), (tracer.returncode, said)
        assert list(slices(box)) == ["bystander"]
        expect_all_is_well(box)

    assert each_fault(trial, log) > 50
