"""The driver's cap among systemd's cgroups. It changes units, so only tests/kernel/run runs it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from hardware.cgroups import WITH_CAPS, is_seen_by_driver
from support import NOBODY, GiB, public_build, wait_until
from support.agent import Agent, refusal, slices

pytestmark = pytest.mark.skipif(
    "TEST_MACHINE_IS_THROWAWAY" not in os.environ, reason="needs make test-kernel"
)

ROOT_CGROUP = Path("/sys/fs/cgroup")
SCOPE = ("systemd-run", "--quiet", "--scope")
RUN = ("gpuslice", "run", "--name=job", "--mode=isolated", "--memory=4G", "--")
NO_LIBRARY = ("env", "-u", "LD_PRELOAD")
IN_COMPANY = ("sh", "-c", '"$@"; exit', "sh")


@pytest.fixture
def box(machine, tmp_path):
    box = machine(driver_version=WITH_CAPS)
    Agent(box, tmp_path, "gpuslice: {driverCap: true}")
    return box


@pytest.fixture
def users_manager():
    """The variables that lead to it."""
    settings = ["Type=notify", "Delegate=pids memory cpu", "TasksMax=infinity"]
    settings += ["RuntimeDirectory=manager", "Environment=XDG_RUNTIME_DIR=/run/manager"]
    start = ["systemd-run", "--unit=manager", f"--uid={NOBODY}", "--slice=user.slice"]
    start += [f"--property={setting}" for setting in settings]
    subprocess.run([*start, "/lib/systemd/systemd", "--user", "--unit=paths.target"], check=True)
    yield {"XDG_RUNTIME_DIR": "/run/manager"}
    subprocess.run(["systemctl", "stop", "manager"], check=True)


def cgroup_of(job):
    return ROOT_CGROUP / Path(f"/proc/{job.pid}/cgroup").read_text().removeprefix("0::/").strip()


def is_held(job):
    return is_seen_by_driver(cgroup_of(job)) and job.try_alloc(4 * GiB) != 0


def test_the_kernel_has_what_the_driver_counts_by():
    assert "misc" in (ROOT_CGROUP / "cgroup.controllers").read_text().split()


@pytest.mark.parametrize(("name", "company"), [("alone", ()), ("beside", IN_COMPANY)])
def test_a_cap_outlasts_what_systemd_does_to_the_cgroups_above(name, company, box):
    scope = [*SCOPE, f"--slice={name}.slice", "--property=TasksMax=infinity"]
    job = box.job(*scope, *company, *RUN, *NO_LIBRARY).init()
    cgroup = cgroup_of(job)
    assert cgroup.parent.name == f"{name}.slice"
    assert cgroup.name.startswith("gpuslice-") == bool(company)
    for words in (f"set-property {name}.slice CPUQuota=150%", "daemon-reload", "daemon-reexec"):
        subprocess.run(["systemctl", *words.split()], check=True)
        assert cgroup_of(job) == cgroup and is_held(job)
    assert "driver" in slices(box)["job"]["enforced_by"]
    job.exit()
    wait_until(lambda: not slices(box) and not cgroup.exists(), "the slice and its cgroup to go")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("TasksMax=100", "has a limit in pids.max"),
        ("MemoryMax=2G", "has a limit in memory.max"),
        ("CPUQuota=150%", "has a limit in cpu.max"),
        ("AllowedCPUs=0", "has a limit in cpuset.cpus"),
        ("DevicePolicy=closed", "filters devices or the network"),
        ("IPAddressDeny=any", "filters devices or the network"),
    ],
)
def test_a_job_is_not_taken_out_of_its_scopes_limits(setting, reason, box):
    scope = [*SCOPE, "--property=TasksMax=infinity", f"--property={setting}"]
    assert reason in refusal(box.run(*scope, *IN_COMPANY, *RUN, "true"))
    box.run(*scope, *RUN, "true", check=True)


def test_a_cgroup_above_that_has_processes_is_named_as_the_obstacle(box):
    nest = 'cd /sys/fs/cgroup/system.slice/busy.scope; mkdir in; sh -c "$0" sh "$@"; exit'
    enter = 'echo $$ >in/cgroup.procs; exec "$@"'
    scope = [*SCOPE, "--unit=busy", "--property=Delegate=yes"]
    told = refusal(box.run(*scope, "sh", "-c", nest, enter, *RUN, "true"))
    assert "busy.scope has processes" in told and "misc controller" in told


def test_a_users_batch_is_capped_in_the_scope_that_the_manual_advises(box, users_manager):
    """It starts below the user's manager, as a desktop's terminal does."""
    load = "env -u LD_PRELOAD gpuslice-load --kernels=1 --memory"
    enter = "echo $$ >/sys/fs/cgroup/user.slice/manager.service/init.scope/cgroup.procs"
    script = f"""{enter}; PATH={public_build()}/bin:$PATH; cd /run/manager
        printf '%s\\n' '{load}=1G' '{load}=2G' >lines
        exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups \
          systemd-run --user --scope -p TasksMax=infinity \
          gpuslice batch --memory=2G --mode=isolated --json lines"""
    result = box.run("sh", "-ec", script, env=users_manager)
    assert result.stdout, result.stderr
    assert [line["exit_status"] for line in json.loads(result.stdout)["lines"]] == [0, 1]
    wait_until(lambda: not [*ROOT_CGROUP.glob("user.slice/**/gpuslice-*")], "the cgroups to go")
