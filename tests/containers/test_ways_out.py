"""A job cannot leave its slice without a word, and `run` knows the lines that would."""

import re
import shlex
import shutil
import subprocess

import pytest
from support import BIN, LIB, GiB, Machine, public_build, require_root, wait_until
from support.agent import hold, refusal, run, slices

SIZE = "--memory 1G --mode isolated"
LOAD = ("gpuslice-load", "--kernels=1")
TOO_MUCH = (*LOAD, "--memory=8G")
CAPPED = "free of 1 GiB"
OUT_OF_MEMORY = 2
SERVICE = 4242


@pytest.fixture(scope="module")
def box():
    with Machine(gpus="2x16GiB") as made:
        yield made


def install(prefix):
    (prefix / "bin").mkdir(parents=True)
    (prefix / "lib").mkdir()
    for source in (BIN / "gpuslice", BIN / "gpusliced", LIB / "libgpuslice-quota.so"):
        shutil.copy(source, prefix / source.parent.name)
    return prefix / "bin/gpuslice", "run", *SIZE.split(), "--"


@pytest.mark.parametrize("name", ["$LIB", "${PLATFORM}", "a$ORIGIN"])
def test_a_loaders_token_in_the_librarys_path_is_not_expanded(box, tmp_path, name):
    assert CAPPED in box.run(*install(tmp_path / name), *LOAD, check=True).stdout


def test_a_job_outlasts_the_link_to_its_library_and_the_loss_of_its_search_path(box, tmp_path):
    launch = install(tmp_path / "my tools")
    remove = 'find "$GPUSLICE_STATE_DIR" -type l -delete; exec "$@"'
    assert CAPPED in box.run(*launch, "sh", "-c", remove, "sh", *LOAD).stdout
    result = box.run(*launch, "env", f"LD_LIBRARY_PATH={box.directory}", *LOAD)
    assert CAPPED in result.stdout and result.stderr == ""


def test_a_process_whose_library_has_gone_is_stopped(machine, tmp_path):
    script = 'rm "$LD_PRELOAD"; exec gpuslice-load --memory=8G --duration=100s --pause=100ms'
    result = machine().run(*install(tmp_path), "sh", "-c", script)
    assert result.returncode != 0 and "and is being stopped" in result.stderr


TRACER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
int NAME(unsigned long long* address, size_t bytes) {
  int (*volatile next)(unsigned long long*, size_t) = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
  fputs(__func__, stderr);
  return next(address, bytes);
}
"""


def test_rtld_next_leads_to_the_cap_and_skips_no_other_interposer(box, tmp_path):
    for name in ("traced", "cuMemAlloc_v2"):
        build = [
            "cc",
            "-shared",
            "-fPIC",
            f"-DNAME={name}",
            "-o",
            tmp_path / f"{name}.so",
            "-xc",
            "-",
        ]
        driver = ["-xnone", "-Wl,--no-as-needed", box.directory / "libcuda.so.1"]
        subprocess.run([*build, *driver], input=TRACER, text=True, check=True)
    allocate = "traced(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(4 << 30))"

    plugin = hold(box, SIZE, stderr=subprocess.DEVNULL).init()
    assert (
        plugin.eval(f"import ctypes; ctypes.CDLL('{tmp_path}/traced.so').{allocate}")
        == OUT_OF_MEMORY
    )

    chain = f'LD_PRELOAD="$LD_PRELOAD:{tmp_path}/traced.so:{tmp_path}/cuMemAlloc_v2.so" exec "$@"'
    job = box.job("gpuslice", "run", *SIZE.split(), "sh", "-c", chain, "sh", stderr=subprocess.PIPE)
    assert job.init().eval(f"import ctypes; ctypes.CDLL(None).{allocate}") == OUT_OF_MEMORY
    assert job.exit() == 0 and job.process.stderr.read().startswith("tracedcuMemAlloc_v2")


def test_services_that_change_their_user_keep_their_slice_and_no_other_user_gets_in(machine):
    require_root()
    box = machine()
    box.state_dir.chmod(0o700)  # as root's own is
    programs = public_build() / "bin"
    env = {"PATH": f"{programs}:{box.env['PATH']}"}
    job = hold(box, "--share 1/16 --mode isolated", env=env)
    for uid in (SERVICE + 1, SERVICE, SERVICE + 1):
        line = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *LOAD]
        said = job.eval(f"import subprocess; subprocess.getoutput({' '.join(line)!r})")
        assert "free of 100" in said and "gpuslice[" not in said, said
    job.eval(f"os.setuid({SERVICE + 2})")
    assert job.init().try_alloc(2 * GiB) == OUT_OF_MEMORY

    variables = {
        name: job.eval(f"os.environ[{name!r}]") for name in ("LD_PRELOAD", "GPUSLICE_SLICE")
    }
    stranger = box.run(*LOAD, env=variables, uid=SERVICE + 3)
    assert "is another user's" in stranger.stderr and "new slice" not in stranger.stderr


def test_a_new_slice_is_not_advised_where_it_would_fail_alike(box):
    result = run(box, SIZE, "env", "GPUSLICE_SLICE=/another/machine/slices/1", *LOAD)
    assert "needs a slice there" in result.stderr and "new slice" not in result.stderr


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("env -i true", "env"),
        ("env -u LD_PRELOAD true", "env"),
        ("env LD_PRELOAD=libm.so.6 true", "env"),
        ("env A=1 sudo true", "sudo"),
        ("su - someone", "su"),
        ("timeout -s INT 1h nice env -i true", "env"),
        ("nohup sudo -u gpuslice true /data/gpuslice", "sudo"),
        ("sh -c 'cd /; exec sudo true'", "sudo"),
        ("sh -c 'A=1 sudo true >/dev/null 2>&1; '", "sudo"),
        ("sh -c 'LD_PRELOAD=libm.so.6 true'", "env"),
        ("sh -c 'A=1 true; B=2'", None),
        ("su someone", None),
        ("env -u A B=1 true -i", None),
        ("sudo docker run image", None),
        ("sudo gpuslice run true", None),
    ],
)
def test_a_command_that_drops_the_slice_is_warned_of_at_its_launch(box, stand_ins, line, culprit):
    said = run(box, SIZE, *shlex.split(line), env=stand_ins, check=True).stderr
    assert said.startswith(f"gpuslice: warning: {culprit} drops") if culprit else said == ""


def test_an_escape_that_was_not_foreseen_is_told_on_the_jobs_stderr_in_its_turn(machine, tmp_path):
    box = machine()
    log = tmp_path / "stderr"
    script = 'echo before >&2; env -u LD_PRELOAD -u GPUSLICE_SLICE "$@"; echo after >&2'
    with log.open("w") as stderr:
        job = box.job("gpuslice", "run", *SIZE.split(), "sh", "-c", script, "sh", stderr=stderr)
    job.init().alloc(8 * GiB)
    wait_until(lambda: "escaped" in log.read_text(), "the notice")
    pid = job.pid
    assert job.exit() == 0
    before, notice, after = log.read_text().splitlines()
    assert (before, after) == ("before", "after")
    assert notice.startswith(f"gpuslice: process {pid} has escaped from the slice")


@pytest.fixture
def stand_ins(box, tmp_path):
    """Programs that only print their arguments."""
    for name in ("docker", "docker-compose", "enroot", "podman", "su", "sudo"):
        (tmp_path / name).symlink_to(shutil.which("echo"))
    return {"PATH": f"{tmp_path}:{box.env['PATH']}"}


@pytest.mark.parametrize(
    "line",
    [
        "docker run @ image -d",
        "docker -H unix:///socket --debug container run @ -it -e -d -w/d image",
        "docker run @ --detach=false --rm image",
        "sudo -u docker docker run @ image",
        "podman --root run run @ --rootfs /a -d",
        "env A=1 enroot start @ image",
    ],
)
def test_the_mounts_go_after_the_verb(box, stand_ins, line):
    said = run(box, SIZE, *line.replace("@ ", "").split(), env=stand_ins, check=True).stdout
    before, _, after = line.removeprefix("env A=1 ").partition(" ")[2].partition("@")
    assert said.startswith(f"{before}--mount ") and said.endswith(f"{after}\n")
    assert "/run/gpuslice-slice/ledger" in said


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (
            "docker run -itd image",
            "docker run --device gpuslice.io/slice=custom "
            "--env 'GPUSLICE_OPTIONS=--memory 1G --mode isolated' -itd image",
        ),
        ("podman run --rm --name a --detach image", "podman run --device"),
        ("sudo docker create image", "sudo docker create --device"),
        ("docker compose -f a.yaml up", "devices: [gpuslice.io/slice=custom]"),
        ("docker-compose up", "devices: [gpuslice.io/slice=custom]"),
        ("docker exec web sh", "create the container with '--device"),
        ("podman kube play a.yaml", "create the container with '--device"),
        ("docker run --device=gpuslice.io/memory=4g image", "without 'gpuslice run': docker run"),
    ],
)
def test_a_container_that_the_slice_could_not_hold_is_refused(box, stand_ins, line, advice):
    assert advice in refusal(run(box, SIZE, *line.split(), env=stand_ins))


@pytest.mark.parametrize("line", ["docker ps", "docker compose logs", "podman pull run", "docker"])
def test_an_engines_other_commands_are_left_as_they_are(box, stand_ins, line):
    result = run(box, SIZE, *line.split(), env=stand_ins, check=True)
    assert result.stdout.split() == line.split()[1:]


@pytest.mark.parametrize(
    "option",
    [
        "--gpus device=1",
        '--gpus="device=1,7"',
        "--device nvidia.com/gpu=1",
        "-eNVIDIA_VISIBLE_DEVICES=1",
    ],
)
def test_runs_slice_is_on_a_gpu_that_the_container_is_given(box, stand_ins, option):
    said = run(
        box, SIZE, "docker", "run", *option.split(), "image", env=stand_ins, check=True
    ).stdout
    assert [uuid in said for uuid in box.uuids()] == [False, True]


def test_a_containers_process_that_ignores_the_preload_list_is_told_of(machine, tmp_path):
    """As under musl. It is no descendant of the job, and only its mount says whose it is."""
    require_root()
    box = machine()
    (tmp_path / "docker").write_text('#!/bin/sh\necho "$@"; exec sleep 1000')
    (tmp_path / "docker").chmod(0o755)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    client = box.popen(
        "gpuslice", "run", *SIZE.split(), tmp_path / "docker", "run", "--name=a", "image", **pipes
    )
    directory = re.search("src=([^,]*),dst=/run/gpuslice-slice,", client.stdout.readline())[1]
    mount = (
        f'mount -t tmpfs none /run; mount --mkdir --bind {directory} /run/gpuslice-slice; exec "$@"'
    )
    job = box.job("unshare", "--mount", "sh", "-ec", mount, "sh").init()
    assert f"process {job.pid} has escaped from the slice 'a'" in client.stderr.readline()
    assert job.pid in slices(box)["a"]["pids"]


def test_an_engines_name_among_another_programs_arguments_means_nothing(box):
    line = ("nice", "sh", "-c", 'echo "$@"; gpuslice-load --kernels=1', "sh", "docker", "run")
    said = run(box, SIZE, *line, check=True).stdout
    assert said.startswith("docker run\n") and CAPPED in said
