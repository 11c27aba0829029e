"""`gpuslice mps get` and `set`, under each form that MPS's replies might take."""

import pytest
from support import ROOT, GiB, MiB, Out

OUT_OF_MEMORY = 2
SM_COUNT = 16

# Between them, these give each reply each of its forms.
DIALECTS = {
    "first": {},
    "second": {
        "mps_error_stream": "stdout",
        "mps_error_status": 0,
        "mps_lock": "flock",
        "mps_privileged": "all",
        "mps_argv": "run",
        "mps_unknown_command": "named",
        "mps_unknown_server": "zero",
        "mps_no_servers": "not_found",
        "mps_status": "labelled",
        "mps_acknowledge": "echo",
        "mps_client_list": "spaces",
        "mps_percentage": "integer",
        "mps_limit": "megabytes",
        "mps_unset_limit": "zero",
        "mps_uuid_limits": "ignored",
    },
    "third": {
        "mps_privileged": "none",
        "mps_unknown_command": "silent",
        "mps_unknown_server": "bare",
        "mps_no_servers": "not_found",
        "mps_status": "unknown",
        "mps_limit": "bytes",
    },
    "fourth": {
        "driver_version": 12020,
        "mps_starting_server": "listed",
        "mps_server_time": "200ms",
    },
}


def holds(limit, size):
    return limit["at_least"] <= size < limit["below"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_settings_reach_new_clients_only_in_every_dialect(site, dialect):
    mps = site(gpus="2x16GiB", sm_count=100, context_memory=0, **DIALECTS[dialect])
    assert mps.status()["state"] == "stopped"
    assert "no MPS daemon answers" in mps.refused("get")
    mps.ok("start", "--gpu", "1,0")
    assert mps.status()["servers"] == []
    assert mps.get()["memory_limits"] == [{"device": 0}, {"device": 1}]

    arguments = "--thread-percentage 50 --memory-limit 1044M --priority below-normal"
    assert "new clients only" in mps.ok("set", *arguments.split())
    defaults = mps.get()
    assert (defaults["thread_percentage"], defaults["priority"]) == (50, "below-normal")
    assert [holds(limit, 1044 * MiB) for limit in defaults["memory_limits"]] == [True, True]

    _, server = mps.start()
    old = mps.client()
    mps.ok("set", "--server", server, "--thread-percentage", "20.5")
    mps.ok("set", "--server", server, "--memory-limit", "512M", "--device", "0")
    own = mps.get("--server", server)
    assert own["thread_percentage"] == pytest.approx(20.5, abs=0.5)
    assert holds(own["memory_limits"][0], 512 * MiB)
    assert holds(own["memory_limits"][1], 1044 * MiB)
    assert mps.get() == defaults

    new = mps.client()
    assert [job.ok("cuDeviceGetAttribute", Out("i"), SM_COUNT, 0) for job in (old, new)] == [50, 20]
    assert [job.try_alloc(GiB) for job in (old, new)] == [0, OUT_OF_MEMORY]
    (listed,) = mps.status()["servers"]
    assert sorted(listed["clients"]) == sorted([old.pid, new.pid])
    assert listed["state"] == ("unknown" if dialect in ("third", "fourth") else "active")

    assert f"add --server {server}" in mps.ok("set", "--thread-percentage", "10")
    assert "has no server 1;" in mps.refused("get", "--server", "1")
    assert "has no server 1;" in mps.refused("set", "--server", "1", "--memory-limit", "1G")
    assert mps.call("terminate", 1, new.pid).stdout == "not a client"
    old.exit()
    new.exit()
    assert "Stopped" in mps.ok("stop")


@pytest.mark.parametrize("unknown_command", ["quoted", "invalid", "named", "silent"])
def test_a_command_that_the_driver_lacks_fails_although_it_exits_0(site, unknown_command):
    mps = site(driver_version=11040, mps_unknown_command=unknown_command)
    mps.ok("start")
    for setting in ("--memory-limit=2G", "--memory-limit=9M", "--priority=1"):
        assert "this driver's MPS" in mps.refused("set", setting)
    assert "100%" in mps.run("get", check=True).stdout


def test_the_manuals_example_runs(machine):
    manual = (ROOT / "docs/reference/mps.md").read_text()
    result = machine().run("sh", "-ec", manual.split("```sh\n")[1].split("```")[0], check=True)
    assert "active, no clients" in result.stdout


def test_bad_input_is_named_and_changes_nothing(site):
    mps = site(gpus="2x16GiB")
    for arguments, expected in {
        "--gpu 2": "no GPU '2'",
        "--gpu GPU-": "more than one GPU",
        "--gpu 0,0": "twice",
        "--gpu ,": "names no GPU",
        "--timeout soon": "not a length of time",
        "--log-dir /dev/null": "/dev/null is not a directory",
    }.items():
        assert expected in mps.refused("start", *arguments.split())
    assert "hides" in mps.refused("start", "--gpu", "0", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert "names no GPU" in mps.refused("start", env={"CUDA_VISIBLE_DEVICES": ""})
    assert mps.residents() == set()

    _, server = mps.start()
    before = mps.get()
    for arguments, expected in {
        "": "nothing to set",
        "--thread-percentage 0": "from 1 to 100",
        "--thread-percentage 101": "from 1 to 100",
        "--memory-limit 20": "has no unit",
        "--memory-limit 1K": "at least 1M",
        "--memory-limit 1G --device 2": "no device 2",
        "--thread-percentage 5 --device 0": "only a memory limit",
        "--priority high": "normal or below-normal",
        f"--priority 1 --server {server}": "no priority for a single server",
        "--thread-percentage 5 --server x": "not a server's PID",
    }.items():
        assert expected in mps.refused("set", *arguments.split())
    assert mps.get() == before
