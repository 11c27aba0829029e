"""The .deb, installed by dpkg: with no init system, and under a real systemd."""

import os
import re
import subprocess

import pytest
from guides.page import Page, add_program
from package.sandbox import Sandbox
from support import NOBODY, ROOT, GiB, MiB, wait_until

CONFIG = "/etc/gpuslice/config.yaml"
ENABLED = "/etc/systemd/system/multi-user.target.wants/gpusliced.service"
OUT_OF_MEMORY = 2


@pytest.fixture(scope="session")
def newer_deb(deb, tmp_path_factory):
    directory = tmp_path_factory.mktemp("newer")
    subprocess.run(["dpkg-deb", "--raw-extract", deb, directory / "root"], check=True)
    control = directory / "root/DEBIAN/control"
    control.write_text(re.sub(r"(?m)^Version: .*", r"\g<0>+1", control.read_text()))
    build = ["dpkg-deb", "--root-owner-group", "-Znone", "--build", "root", "newer.deb"]
    subprocess.run(build, cwd=directory, check=True)
    return directory / "newer.deb"


@pytest.fixture
def node(deb):
    """A machine with a simulated GPU, on which installing the package has started the service."""
    with Sandbox(systemd=True) as box:
        box.run("dpkg", "--unpack", box.add(deb))
        box.simulate_gpu()
        box.run("dpkg", "--configure", "gpuslice")
        yield box
        print(box.path("/tmp/log").read_text())


def agent_pid(box):
    return int(box.run("systemctl", "show", "--value", "--property=MainPID", "gpusliced"))


def mps_pids(box):
    """The processes that the service holds besides the agent and its passing helpers."""
    pids = box.run("cat", "/sys/fs/cgroup/system.slice/gpusliced.service/cgroup.procs").split()
    commands = {pid: box.attempt("cat", f"/proc/{pid}/cmdline").stdout for pid in pids}
    return {pid for pid, line in commands.items() if re.search(r"mps-server|control\0.*-d", line)}


def dependencies(deb):
    return subprocess.check_output(["dpkg-deb", "--field", deb, "Depends"], text=True).split(", ")


def test_it_depends_on_no_library_but_glibc_2_28(deb):
    assert dependencies(deb) == ["libc6 (>= 2.28)", "init-system-helpers (>= 1.54~)\n"]


@pytest.mark.usefixtures("dist")
def test_without_the_old_glibc_only_a_deb_for_this_release_can_be_made(tmp_path):
    package = [ROOT / "packaging/package.py", "--output", tmp_path, "--sysroot", tmp_path]
    refusal = subprocess.run([*package, "deb", "tarball"], capture_output=True, text=True)
    assert (refusal.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "FORMATS=deb" in refusal.stderr
    deb = subprocess.check_output([*package, "deb"], text=True).strip()
    assert re.fullmatch(r"libc6 \(>= 2\.[3-9]\d\)", dependencies(deb)[0])


def test_without_systemd_it_installs_runs_a_job_upgrades_and_purges(deb, newer_deb):
    with Sandbox() as box:
        assert "gpuslice:" not in box.attempt("dpkg", "--install", box.add(deb)).stderr
        assert box.run("dpkg", "--verify", "gpuslice") == ""
        assert box.path(ENABLED).is_symlink()
        job = ["gpuslice-sim", "--", "gpuslice", "run", "--memory=2G", "--", "gpuslice-load"]
        assert "free of 2 GiB" in box.run(*job, "--memory=1G", "--kernels=1", uid=NOBODY)
        assert "OUT_OF_MEMORY" in box.attempt(*job, "--memory=3G", uid=NOBODY).stderr

        box.path(CONFIG).write_text("gpuslice: {stopGrace: 1m}\n")
        box.path(ENABLED).unlink()
        box.run("dpkg", "--install", box.add(newer_deb))
        assert box.path(CONFIG).read_text() == "gpuslice: {stopGrace: 1m}\n"
        assert not box.path(ENABLED).is_symlink()

        listed = box.run("dpkg", "--listfiles", "gpuslice").splitlines()
        box.run("dpkg", "--purge", "gpuslice")
        assert not [
            name for name in listed if "gpuslice" in name and os.path.lexists(box.path(name))
        ]


def test_with_no_driver_it_installs_and_says_that_the_agent_is_down(deb):
    with Sandbox(systemd=True) as box:
        result = box.attempt("dpkg", "--install", box.add(deb))
        assert result.returncode == 0
        assert "the agent is not running" in result.stderr
        assert box.run("systemctl", "is-enabled", "gpusliced") == "enabled"
        verdict = box.attempt("systemd-analyze", "verify", "gpusliced.service")
        assert (verdict.returncode, verdict.stderr) == (0, "")


def test_jobs_and_their_daemon_outlive_every_end_of_the_agent(node, newer_deb):
    run = ["gpuslice", "run", "--mode=overlap", "--memory=2G", "--name=train", "--"]
    job = node.job(*run, uid=NOBODY).init()
    job.alloc(1 * GiB)
    kernel = job.kernel()
    daemon_and_server = mps_pids(node)
    assert len(daemon_and_server) == 2
    for space in ("mnt", "ipc", "net", "pid"):
        links = (f"/proc/{pid}/ns/{space}" for pid in (*daemon_and_server, job.pid))
        assert len(set(node.run("readlink", *links).split())) == 1

    for event in (
        ["systemctl", "restart", "gpusliced"],
        ["sh", "-ec", "systemctl stop gpusliced; systemctl start gpusliced"],
        ["systemctl", "kill", "--kill-who=main", "--signal=KILL", "gpusliced"],
        ["dpkg", "--install", node.add(newer_deb)],
    ):
        before = agent_pid(node)
        node.run(*event)
        wait_until(lambda before=before: agent_pid(node) not in (0, before), "a new agent")
        assert node.slices()["train"]["gpus"][0]["memory_used"] >= 1 * GiB
        assert job.launch(kernel, 1000) == job.status("cuCtxSynchronize") == 0
        assert job.try_alloc(1 * GiB) == OUT_OF_MEMORY
        assert mps_pids(node) == daemon_and_server

    # The job has the old library, and a program that it starts gets the new one. They share a cap.
    assert "libgpuslice-quota.so (deleted)" in node.run("cat", f"/proc/{job.pid}/maps")
    assert node.run("readlink", f"/proc/{agent_pid(node)}/exe") == "/usr/bin/gpusliced"
    child = "__import__('subprocess').getoutput('gpuslice-load --kernels=1 --memory={}')"
    assert "ran 1 kernel" in job.eval(child.format("100M"))
    assert "OUT_OF_MEMORY" in job.eval(child.format("1G"))
    node.run("gpuslice", "set", "train", "--memory=4G", uid=NOBODY)
    job.alloc(1 * GiB)

    removal = node.attempt("dpkg", "--remove", "gpuslice")
    assert removal.returncode == 0
    assert "running jobs keep their limits" in removal.stderr
    assert agent_pid(node) == 0
    assert (job.try_alloc(100 * MiB), job.try_alloc(2 * GiB)) == (0, OUT_OF_MEMORY)
    assert mps_pids(node) == daemon_and_server


def test_the_service_reloads_and_when_idle_leaves_nothing(node):
    # It is listening as soon as it has started, and the packaged file sets nothing.
    node.path("/tmp/defaults.yaml").write_text("version: v1\n")
    node.run("gpuslice", "ready", "--config=/tmp/defaults.yaml", "--wait=30s")
    commented = node.path(CONFIG).read_text()
    spelt_out = re.sub(r"(?m)^  # (?= *\w+:)", "  ", commented)
    assert "\n    idleTimeout:" in spelt_out
    node.path("/tmp/defaults.yaml").write_text(spelt_out)
    node.run("gpuslice", "ready", "--config=/tmp/defaults.yaml")

    agent = agent_pid(node)
    node.path(CONFIG).write_text("gpuslice: {mode: overlap}\n")
    node.run("systemctl", "reload", "gpusliced")
    node.run("gpuslice", "ready", "--config", CONFIG, "--wait=30s")
    assert agent_pid(node) == agent

    node.run("gpuslice", "run", "--memory=2G", "gpuslice-load", "--kernels=1", uid=NOBODY)
    wait_until(lambda: not node.slices(), "the slice to be freed")
    assert mps_pids(node)
    node.run("systemctl", "stop", "gpusliced")
    assert node.run("systemctl", "show", "--property=Result", "gpusliced") == "Result=success"
    assert not node.path("/run/gpuslice/agent.sock").exists()
    assert "nvidia-cuda-mps" not in node.attempt("sh", "-c", "cat /proc/*/comm").stdout


def test_a_job_that_comes_during_a_restart_waits_for_the_system_agent(node):
    node.extend_unit("ExecStartPre=/bin/sh -c 'touch /tmp/between; cat /tmp/gate'")
    os.mkfifo(node.path("/tmp/gate"))
    node.run("systemctl", "daemon-reload")
    node.run("systemctl", "restart", "--no-block", "gpusliced")
    wait_until(node.path("/tmp/between").exists, "the old agent to go")
    assert node.path("/run/gpuslice/agent.sock").exists()

    job = node.job("gpuslice", "run", "--memory=2G", "--", uid=NOBODY)
    node.path("/tmp/gate").write_text("")
    assert job.eval("os.environ['GPUSLICE_SLICE']").startswith("/run/gpuslice/")


def test_the_metrics_service_serves_without_privilege(node):
    node.run("ip", "link", "set", "lo", "up")
    node.run("systemctl", "enable", "--now", "gpuslice-metrics")
    scrape = r"exec <>/dev/tcp/127.0.0.1/9835 && printf 'GET /metrics HTTP/1.0\r\n\r\n' >&0 && cat"
    wait_until(lambda: "gpuslice_gpu_healthy" in node.attempt("bash", "-c", scrape).stdout)
    pid = node.run("systemctl", "show", "--value", "--property=MainPID", "gpuslice-metrics")
    assert node.run("stat", "--format=%u", f"/proc/{pid}/") != "0"


def test_the_serving_guides_unit_keeps_its_room_through_a_crash_and_a_restart(node):
    (unit,) = Page("serving.md").blocks("ini")
    node.path("/etc/systemd/system/chat.service").write_text(unit.replace("=models", "=nobody"))
    add_program(node.path("/usr/bin"), "vllm", "exec sleep 600")

    def server():
        chat = node.slices().get("chat", {})
        return chat.get("state") == "running" and chat["pids"]

    node.run("systemctl", "start", "chat")
    pids = wait_until(server)
    node.popen("gpuslice", "run", "--wait", "--", "sleep", "600")
    wait_until(lambda: "QUEUED" in node.run("gpuslice", "ls"))
    for event in (["kill", "--signal=KILL"], ["restart"]):
        node.run("systemctl", *event, "chat")
        pids = wait_until(lambda before=pids: (now := server()) != before and now, "a new server")
    assert node.run("gpuslice", "usage", "--by=name", "--csv").count('"chat",3,') == 1
    assert node.path("/var/lib/gpuslice/history.db").exists()
