"""gpuslice inside a real gVisor of 2024, on simulated GPUs.

That kernel names the asker when it is asked for a socket's peer, has no pidfds, takes no last
descriptor above INT_MAX in close_range, and refuses a datagram's knock on a live socket.
"""

import json

import pytest
from support import BUILD, NOBODY, public_build, require
from support.host import PYTHON
from support.sealed import Sealed

RUNSC = BUILD / "deps/gvisor/usr/bin/runsc"
LOAD = "gpuslice-load --kernels 1"
AWAIT = 'await() { for _ in $(seq 300); do eval "$1" && return; sleep 0.1; done; return 1; }'
AS_NOBODY = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"


@pytest.fixture
def in_gvisor(tmp_path):
    """Runs a shell script, which must succeed, and gives what it printed."""
    require(RUNSC.exists(), "needs tools/unpack-suites")

    def run(script, *knobs):
        runsc = (RUNSC, f"--root={tmp_path}", "--network=none", "--ignore-cgroups", "do")
        sim = (
            public_build() / "bin/gpuslice-sim",
            "--gpus=1x16GiB",
            *(f"--set={k}" for k in knobs),
        )
        command = (*runsc, *sim, "--", "sh", "-ec", f"{AWAIT}; {script}")
        return host.run(*command, check=True, timeout=170).stdout

    with Sealed(tmp_path) as host:
        yield run


def test_a_slice_is_its_callers_and_ends_with_it(in_gvisor):
    script = f"""
        gpuslice run --share 1/4 --name job -- sh -c '{LOAD}; exec sleep 600' &
        await 'gpuslice ls --json | grep -q job'
        gpuslice run --share 1/4 --name brief -- {LOAD}
        await '! gpuslice ls --json | grep -q brief'
        gpuslice stop job
        wait $! || echo "status $?"
        gpuslice ls --json --all >&2
        grep -c serving $GPUSLICE_STATE_DIR/agent.log
    """
    printed = in_gvisor(script)
    assert " 26 SMs" in printed
    assert printed.endswith("status 143\n1\n")


def test_a_system_agent_tells_its_users_apart_and_refuses_one_it_cannot_name(in_gvisor):
    nameless = (
        "import os, socket; s = socket.socket(socket.AF_UNIX);"
        "s.connect(os.environ['GPUSLICE_STATE_DIR'] + '/agent.sock'); s.send(b'{');"
        "os.system('kill -CONT ' + os.environ['AGENT']); print(s.recv(999).decode())"
    )
    script = f"""
        gpusliced 2>/dev/null & export AGENT=$!
        await 'test -S $GPUSLICE_STATE_DIR/agent.sock'
        gpuslice run --memory 1G --name roots -- sleep 600 &
        await 'gpuslice ls --json | grep -q roots'
        {AS_NOBODY} gpuslice stop roots 2>&1 || true
        kill -STOP $AGENT; {PYTHON} -c "{nameless}"
        echo ---; {AS_NOBODY} gpuslice run --memory 1G --name users -- gpuslice ls --json
    """
    refusals, listing = in_gvisor(script).split("---\n")
    assert "belongs to root" in refusals
    assert "does not tell the agent who is calling" in refusals
    users = {entry["name"]: entry["user"] for entry in json.loads(listing)["slices"]}
    assert users == {"roots": "root", "users": "nobody"}


def test_a_client_with_no_other_sign_of_mps_knows_its_daemon_by_the_lock(in_gvisor):
    script = f"gpuslice run --memory 2G --mode overlap -- {LOAD}"
    assert "ran 1 kernels" in in_gvisor(script, "mps_attribute=absent")


def test_mode_auto_runs_the_job_where_every_server_fails(in_gvisor):
    script = f"gpuslice run --share 1/4 -- sh -c '{LOAD} >&2; gpuslice ls --json'"
    (job,) = json.loads(in_gvisor(script, "mps_server_crashes=1"))["slices"]
    assert job["mode"] == "isolated" and "cannot use MPS" in job["mode_reason"]


def test_a_slurm_jobs_slice_is_reclaimed_only_once_its_step_has_died(in_gvisor):
    step = (
        "import socket, time; s = socket.socket(socket.AF_UNIX);"
        "s.bind('spool/n_1.0'); s.listen(); open('listening', 'w'); time.sleep(600)"
    )
    script = f"""
        cd $GPUSLICE_SIM_DIR/tmp; mkdir spool
        printf 'SlurmdSpoolDir=%s/spool\\nNodeName=n Gres=gpu:1,mps:100\\n' $PWD >slurm.conf
        printf 'Name=gpu File=/dev/nvidia0\\nName=mps Count=100\\n' >gres.conf
        export SLURM_CONF=$PWD/slurm.conf SLURMD_NODENAME=n SLURM_JOB_UID=0 SLURM_JOB_GID=0
        export SLURM_JOB_ID=1 SLURM_JOB_GPUS=0
        gpusliced 2>/dev/null &
        await 'gpuslice ready >&2'
        SLURM_SCRIPT_CONTEXT=prolog_slurmd gpuslice-slurm
        {PYTHON} -c "{step}" & step=$!
        await 'test -e listening'
        SLURM_SCRIPT_CONTEXT=epilog_slurmd gpuslice-slurm; gpuslice ls --json
        kill -KILL $step; wait $step || true
        SLURM_SCRIPT_CONTEXT=epilog_slurmd gpuslice-slurm; gpuslice ls --json
    """
    listings = [json.loads(line)["slices"] for line in in_gvisor(script).splitlines()]
    assert [[entry["name"] for entry in slices] for slices in listings] == [["slurm-1"], []]
