"""Whose directory and whose daemon it is."""

import os
import shutil
import signal
from pathlib import Path

from support import NOBODY, require, require_root, wait_until

CONTROL = "nvidia-cuda-mps-control"
DENIED = 7


def require_namespaces(machine):
    probe = machine.run("unshare", "--mount", "--pid", "--fork", "--mount-proc", "true")
    require(probe.returncode == 0, "needs mount and PID namespaces")


def test_a_pipe_path_of_87_bytes_works_and_one_more_is_refused_by_name(site, scratch):
    mps = site().beside("x" * (86 - len(str(scratch))))
    mps.start()
    longer = mps.beside(mps.pipe.name + "x")
    for verb in ("start", "stop", "status"):
        assert f"{longer.pipe} is too long: 88 bytes" in longer.refused(verb)
    assert not longer.pipe.exists()


def test_a_file_is_no_pipe_directory(site):
    mps = site()
    mps.pipe.touch()
    assert f"{mps.pipe} is not a directory" in mps.refused("start")


def test_a_users_file_with_the_sockets_name_is_never_removed(site):
    mps = site()
    mps.pipe.mkdir()
    (mps.pipe / "control").write_text("Source: mine")
    assert "No MPS daemon was running" in mps.ok("stop")
    assert f"{mps.pipe}/control is in the way" in mps.refused("start")
    assert (mps.pipe / "control").read_text() == "Source: mine"


def test_a_daemon_that_was_given_no_directory_is_proven_by_its_lock_file(site):
    mps = site()
    mps.machine.run(CONTROL, "-d", check=True)
    mps.pipe = next(mps.machine.directory.glob("tmp/**/control_lock")).parent
    os.kill(mps.status()["pid"], signal.SIGSTOP)
    assert "Killed" in mps.ok("stop", "--timeout", "1s", "--grace", "0")
    assert mps.status()["state"] == "stopped"


def test_a_containers_daemon_is_known_by_its_directory_and_not_by_its_path(site):
    mps = site()
    require_namespaces(mps.machine)
    outside = mps.beside("volume")
    mps.pipe.mkdir()
    outside.pipe.mkdir()
    script = f"mount --bind {outside.pipe} {mps.pipe} && gpuslice mps start --server"
    mps.machine.run("unshare", "--mount", "sh", "-c", script, env=mps.env, check=True)
    contained = mps.residents()
    assert len(contained) == 2
    assert "No MPS daemon was running" in mps.ok("stop")
    assert mps.residents() == contained

    os.kill(outside.status()["pid"], signal.SIGSTOP)
    assert "Killed" in outside.ok("stop", "--timeout", "1s", "--grace", "0")
    assert mps.residents() == set()


def test_a_keepers_daemon_is_found_with_its_directory_gone(site):
    mps = site()
    require_namespaces(mps.machine)
    start = "unshare", "--mount", "gpuslice", "mps", "start", "--server"
    mps.machine.run(*start, env=mps.env, check=True)
    assert len(mps.residents()) == 2
    shutil.rmtree(mps.pipe)
    assert "Killed" in mps.ok("stop")
    assert mps.residents() == set()


def test_a_daemon_in_another_pid_namespace_can_be_told_to_quit_but_not_killed(site):
    mps = site()
    require_namespaces(mps.machine)
    before = mps.start()
    stop = ("unshare", "--pid", "--fork", "--mount-proc", "gpuslice", "mps", "stop")
    os.kill(before[0], signal.SIGSTOP)
    assert "proven" in mps.machine.run(*stop, "--timeout=1s", "--grace=0", env=mps.env).stderr
    assert mps.residents() == set(before)
    assert (mps.pipe / "control").is_socket()

    mps.ok("stop", "--timeout", "1s", "--grace", "0")
    mps.start()
    assert "Stopped" in mps.machine.run(*stop, env=mps.env, check=True).stderr
    wait_until(lambda: not mps.residents(), "the daemon to exit")


def test_a_job_cannot_change_its_slices_daemon_by_accident(site):
    mps = site()
    before = mps.start()
    env = {**mps.env, "GPUSLICE_SLICE": "/a/slice"}
    for command in (["stop"], ["start"], ["set", "--priority=1"]):
        assert "inside a slice" in mps.machine.run("gpuslice", "mps", *command, env=env).stderr
    assert mps.residents() == set(before)


def test_nor_can_a_container_whose_slice_is_a_mount_and_not_a_variable(machine):
    require_root()
    as_in_a_pod = (
        'mount -t tmpfs none /run && ln -s "$GPUSLICE_SLICE" /run/gpuslice-slice && '
        "env -u GPUSLICE_SLICE gpuslice mps stop"
    )
    job = ("gpuslice", "run", "--share=1/2", "--", "unshare", "-m", "sh", "-c", as_in_a_pod)
    assert "inside a slice" in machine().run(*job).stderr


def test_a_user_runs_a_daemon_that_nobody_else_takes_over(site):
    require_root()
    mps = site()
    before = mps.start(uid=NOBODY)
    for other in (None, NOBODY - 1):
        for verb in ("start", "stop"):
            assert f"{mps.pipe} belongs to uid {NOBODY}" in mps.refused(verb, uid=other)
    assert mps.residents() == set(before)
    assert "Stopped" in mps.ok("stop", uid=NOBODY)


def test_roots_multi_user_daemon_serves_a_user_who_cannot_stop_it(site):
    require_root()
    mps = site()
    assert "only root" in mps.refused("start", "--multi-user", uid=NOBODY)
    mps.ok("start", "--multi-user", umask=0o077)
    clients = [mps.client(), mps.client(uid=NOBODY)]
    assert "Reusing" in mps.ok("start", uid=NOBODY)
    assert "another user's" in mps.refused("stop", uid=NOBODY)
    status = mps.status()
    assert status["multi_user"]
    assert sorted(status["servers"][0]["clients"]) == sorted(client.pid for client in clients)


def test_root_runs_a_daemon_as_a_user_and_kills_only_that_users_processes(mps):
    require_root()
    server = int(mps.call("start", uid=NOBODY).stdout)
    assert mps.pipe.stat().st_uid == NOBODY
    assert {Path(f"/proc/{pid}").stat().st_uid for pid in mps.residents()} == {NOBODY}
    client = mps.client(uid=NOBODY)
    status = mps.status(uid=NOBODY)
    assert status["servers"] == [{"pid": server, "state": "active", "clients": [client.pid]}]

    os.kill(status["pid"], signal.SIGSTOP)
    (mps.pipe / "nvidia-cuda-mps-control.pid").write_text(str(mps.bystanders[0]))
    assert mps.call("stop", uid=NOBODY, milliseconds=1000).stdout == "killed"
    assert mps.residents() == {client.pid}


def test_root_follows_no_path_that_the_user_could_change(site, scratch):
    require_root()
    mps = site()
    private = scratch / "private"
    private.mkdir(0o700)
    mps.pipe.symlink_to(private)
    os.lchown(mps.pipe, NOBODY, NOBODY)
    assert "not a directory" in mps.call("start", uid=NOBODY).stderr

    (scratch / "home").mkdir()
    os.chown(scratch / "home", NOBODY, NOBODY)
    (scratch / "alias").symlink_to("home")
    for path in ("home/pipe", "alias/pipe"):
        result = mps.beside(path).call("start", uid=NOBODY)
        assert result.returncode == DENIED
        assert f"under {scratch}/home, which others can change" in result.stderr

    (private / "file").touch()
    assert "in use by root" in mps.beside("private").call("start", uid=NOBODY).stderr
    assert private.stat().st_uid == 0


def test_root_reads_and_trims_only_logs_that_are_the_users_own(site, scratch):
    require_root()
    mps = site()
    mps.pipe.mkdir()
    os.chown(mps.pipe, NOBODY, NOBODY)
    roots = scratch / "roots"
    contents = "Failed to start : this is root's\n" * 100_000
    roots.write_text(contents)
    (mps.pipe / "control.log").symlink_to(roots)
    os.link(roots, mps.pipe / "server.log")
    assert mps.call("logs", uid=NOBODY).stdout == ""
    assert roots.read_text() == contents

    os.chown(roots, NOBODY, NOBODY)
    assert "Failed to start" in mps.call("logs", uid=NOBODY).stdout
