"""Slices for the containers of real Docker, Compose and podman."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass

import pytest
from containers.workstation import ALICE, DEPS, GPUS, IMAGE, Workstation
from support import ROOT, GiB, require, wait_until
from support.agent import refusal, run, slices

LOAD = ("gpuslice-load", "--kernels", "1")
TOO_MUCH = (*LOAD, "--memory", "8G")
IDLE = ("sleep", "1000")
CUSTOM = "--device gpuslice.io/slice=custom"


@pytest.fixture(scope="module")
def shared_station():
    with Workstation(agent="stopGrace: 1s, limits: {users: {alice: {memory: 6G}}}") as made:
        made.run("gpuslice", "setup", "containers", check=True)
        yield made


@dataclass
class Engine:
    station: Workstation
    name: str
    uid: int | None

    def __call__(self, *arguments, check=True):
        return self.station.run(self.name, *arguments, uid=self.uid, check=check)

    def line(self, options, *command):
        words = options.split() if isinstance(options, str) else options
        return [self.name, "run", "--network=none", *GPUS, *words, IMAGE, *command]

    def run(self, options, *command, check=False):
        return self(*self.line(options, *command)[1:], check=check)

    def is_running(self, name):
        return self("inspect", "--format={{.State.Running}}", name).stdout == "true\n"


@pytest.fixture
def station(shared_station):
    yield shared_station
    wait_until(lambda: not slices(shared_station), "every slice to be freed")


@pytest.fixture
def engine(request, station):
    name, uid = {"rootless": ("podman", ALICE)}.get(request.param, (request.param, None))
    station.start_engine(name, uid)
    made = Engine(station, name, uid)
    yield made
    if left := made("ps", "--quiet").stdout.split():
        made("kill", *left)


def on(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


def assert_capped(result, size):
    said = result.stdout + result.stderr
    assert f"free of {size}" in said and "OUT_OF_MEMORY" in said and result.returncode != 0, result


@on("docker", "podman", "rootless")
def test_a_devices_slice_lives_as_long_as_its_container_and_holds_all_in_it(station, engine):
    engine.run("--detach --name web --device gpuslice.io/memory=4g", *IDLE, check=True)
    first = slices(station)["web"]
    assert (first["user"], first["mode"]) == ("alice" if engine.uid else "root", "isolated")
    assert (first["gpus"][0]["memory_limit"], first["command"]) == (4 * GiB, "sleep 1000")
    bare = ("exec", "--user=1234", "web", "env", "-i", "/bin/gpuslice-load")
    assert_capped(engine(*bare, *TOO_MUCH[1:], check=False), "4 GiB")

    engine("restart", "-t0", "web")
    assert list(slices(station)) == ["web"] and slices(station)["web"]["started"] > first["started"]
    assert_capped(engine("exec", "web", *TOO_MUCH, check=False), "4 GiB")

    # As a container's first process, sleep ignores SIGTERM.
    station.run("gpuslice", "stop", "web", uid=engine.uid, check=True)
    assert slices(station) == {}
    wait_until(lambda: not engine.is_running("web"), "the container to stop")


@on("docker")
def test_a_restart_policy_brings_back_a_container_that_crashed_but_not_one_that_was_stopped(
    station, engine
):
    engine.run("--detach --restart always --name ever --device gpuslice.io/share=1of4", *IDLE)
    first = slices(station)["ever"]
    assert first["gpus"][0]["compute_limit"] == 25
    station.run("sh", "-c", f"kill -KILL {first['pids'][0]}", check=True)
    wait_until(
        lambda: slices(station).get("ever", first)["started"] > first["started"], "a restart"
    )

    station.run("gpuslice", "stop", "ever", check=True)
    wait_until(lambda: not engine.is_running("ever"), "the engine to give up")
    assert slices(station) == {}
    engine("start", "ever")
    assert list(slices(station)) == ["ever"]
    engine("stop", "-t0", "ever")


@on("podman")
def test_a_variable_or_an_annotation_gives_any_option_of_run(station, engine):
    variable = ["--env", "GPUSLICE_OPTIONS='--memory 1.5G --compute=30 --gpu 1 --name odd'\r"]
    engine.run(["--detach", "--read-only", *CUSTOM.split(), *variable], *IDLE, check=True)
    (grant,) = slices(station)["odd"]["gpus"]
    assert (grant["memory_limit"], grant["compute_limit"], grant["index"]) == (1.5 * GiB, 30, 1)
    annotation = ["--annotation", "gpuslice.io/options=--memory 1G"]
    assert_capped(engine.run([*CUSTOM.split(), *variable, *annotation], *TOO_MUCH), "1 GiB")


@on("podman")
def test_a_container_can_keep_its_room_over_a_restart_and_be_suspended(station, engine):
    options = ["--detach", "--name=big", *CUSTOM.split(), "--env"]
    options.append("GPUSLICE_OPTIONS=--memory 12G --gpu 0 --keep 1h --suspendable")
    engine.run(options, "gpuslice-load", "--duration=100s", "--pause=10ms", check=True)
    engine("restart", "-t0", "big")
    wait_until(lambda: slices(station)["big"]["gpus"][0]["memory_used"], "the job's context")
    station.run("gpuslice", "suspend", "big", check=True)
    assert {name: one["state"] for name, one in slices(station).items()} == {"big": "suspended"}
    station.run("gpuslice", "resume", "big", check=True)
    engine("kill", "big")
    wait_until(lambda: slices(station)["big"]["state"] == "kept", "the room to be kept")
    station.run("gpuslice", "stop", "big", check=True)


@on("docker")
def test_a_container_can_be_a_client_of_its_users_mps_server(station, engine):
    options = "--detach --name mps --ipc host --user 1234:1234 --device gpuslice.io/share=1of4"
    overlap = ["--env", "GPUSLICE_OPTIONS=--mode overlap"]
    engine.run(
        [*options.split(), *overlap],
        "gpuslice-load",
        "--duration=100s",
        "--pause=100ms",
        check=True,
    )

    def kinds():
        state = json.loads(station.run("gpuslice-sim", "inspect", check=True).stdout)
        return {process["kind"] for process in state["processes"] if process["state"] == "running"}

    wait_until(lambda: "mps_client" in kinds(), "the container to attach")
    assert slices(station)["mps"]["mode"] == "overlap"
    station.run("gpuslice", "stop", "mps", check=True)
    wait_until(lambda: not engine.is_running("mps"), "the container to stop")


@on("podman")
@pytest.mark.parametrize("gpus", ["--device nvidia.com/gpu=1", "--env NVIDIA_VISIBLE_DEVICES=1"])
def test_the_slice_is_on_a_gpu_that_the_container_has(station, engine, gpus):
    options = f"--detach --rm --name one {gpus} --device gpuslice.io/memory=1g"
    engine("run", *options.split(), IMAGE, *IDLE)
    assert slices(station)["one"]["gpus"][0]["index"] == 1
    engine("rm", "--force", "-t0", "one")


@on("docker")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--device gpuslice.io/memory=20g", "20 GiB"),
        ("--device gpuslice.io/memory=1g --device gpuslice.io/share=1of2", "asks for 2 slices"),
        (CUSTOM, "needs a size"),
        (f"{CUSTOM} --env GPUSLICE_OPTIONS=", "needs a size"),
        (f"{CUSTOM} --env GPUSLICE_OPTIONS=--memory=lots", "'lots' is not a size"),
        ("--device gpuslice.io/memory=1g --env GPUSLICE_OPTIONS=--share=1/2", "has a size already"),
    ],
)
def test_a_container_that_cannot_have_its_slice_does_not_start(engine, options, cause):
    result = engine.run(options, "sh", "-c", "echo started")
    assert result.returncode != 0 and result.stdout == ""
    assert cause in result.stderr.partition("gpuslice: ")[2], result


@on("docker", "podman")
def test_a_containers_own_mounts_do_not_hide_the_library(engine):
    assert_capped(engine.run("--tmpfs /run --device gpuslice.io/memory=1g", *TOO_MUCH), "1 GiB")


@on("podman")
def test_under_crun_too_a_container_is_capped_or_told_why_it_cannot_start(engine):
    crun = "--runtime=/usr/local/bin/crun --cgroups=disabled --device gpuslice.io/memory="
    assert_capped(engine.run(f"{crun}1g", *TOO_MUCH), "1 GiB")
    assert "gpuslice: 20 GiB is larger than" in engine.run(f"{crun}20g", "true").stderr


@on("podman")
def test_the_user_that_roots_container_runs_as_has_no_say_over_it(station, engine):
    engine.run(f"-d --name db --user {ALICE} --device gpuslice.io/memory=8g", *IDLE, check=True)
    assert slices(station)["db"]["user"] == "root"
    assert station.run("gpuslice", "stop", "db", uid=ALICE).returncode == 1


@on("podman")
def test_a_container_that_shares_the_hosts_run_leaves_its_jobs_working(station, engine):
    engine.run("--volume /run:/run --device gpuslice.io/memory=1g", "true", check=True)
    assert station.path("/run/gpuslice-slice").is_dir()
    assert_capped(run(station, "--memory 2G", *TOO_MUCH), "2 GiB")


@on("rootless")
def test_a_rootless_container_counts_against_its_users_limits(engine):
    result = engine.run("--device gpuslice.io/memory=8g", "true")
    assert result.returncode != 0 and re.search("gpuslice: .*alice", result.stderr), result


@on("podman")
def test_a_runtime_that_skips_the_hook_gives_no_gpu(station, engine):
    spec = json.loads(station.path("/etc/cdi/gpuslice.io-slice.json").read_text())
    spec.update(
        kind="example.com/hookless", devices=[{"name": "a", "containerEdits": {"env": ["A=1"]}}]
    )
    station.path("/run/cdi/hookless.json").write_text(json.dumps(spec))
    result = engine.run("--device example.com/hookless=a", *TOO_MUCH)
    assert result.returncode != 0 and "a runtime that runs OCI hooks" in result.stderr, result


@on("docker", "podman", "rootless")
def test_run_holds_a_container_in_the_foreground_and_stop_ends_it(station, engine):
    script = f"{' '.join(TOO_MUCH)} 2>&1; echo done; exec sleep 1000"
    line = engine.line("--name front --user 1234", "sh", "-c", script)
    job = station.popen(
        "gpuslice", "run", "--memory=2G", *line, uid=engine.uid, stdout=subprocess.PIPE
    )
    said = "".join(iter(lambda: job.stdout.readline() or "done\n", "done\n"))
    assert "free of 2 GiB" in said and "OUT_OF_MEMORY" in said and "cannot open" not in said
    station.run("gpuslice", "stop", "front", uid=engine.uid, check=True)
    wait_until(lambda: not engine.is_running("front"), "the container to stop")


@on("docker")
def test_run_refuses_a_detached_container_with_a_line_that_works(station, engine):
    line = engine.line("-itd --name later", *IDLE)
    said = refusal(station.run("gpuslice", "run", "--memory", "1.5 GiB", *line))
    station.run("sh", "-c", said.partition(", run: ")[2], check=True)
    assert slices(station)["later"]["gpus"][0]["memory_limit"] == 1.5 * GiB


@on("podman")
def test_a_script_that_mounts_the_slice_by_hand_works_and_one_that_does_not_is_told(
    station, engine
):
    mounts = '-v "$LD_PRELOAD:/q.so" -e LD_PRELOAD=/q.so -v "$GPUSLICE_SLICE:/run/gpuslice-slice"'
    by_hand = run(station, "--memory 2G", "sh", "-c", " ".join(engine.line(mounts, *TOO_MUCH)))
    assert_capped(by_hand, "2 GiB")
    assert "outside this slice" not in by_hand.stderr
    without = run(station, "--memory 2G", "sh", "-c", " ".join(engine.line("", "true")))
    assert "what podman starts is outside this slice" in without.stderr and without.returncode == 0


@on("docker")
def test_the_guides_compose_file_gives_two_capped_servers(station, engine):
    require((DEPS / "container-tools/bin/docker-compose").exists(), "needs micromamba")
    guide = (ROOT / "docs/guides/containers.md").read_text()
    (station.dir / "compose.yaml").write_text(re.search("```yaml\n(.*?)```", guide, re.S)[1])
    ours = {"image": IMAGE, "command": IDLE, "network_mode": "none", "stop_grace_period": "0s"}
    services = "".join(
        f"  {name}: {json.dumps(ours)[:-1]}, ports: !reset [], volumes: !reset []}}\n"
        for name in ("chat", "embeddings")
    )
    (station.dir / "compose.override.yaml").write_text("services:\n" + services)
    compose = ("compose", "--project-directory", station.dir, "--project-name", "llm")
    engine(*compose, "up", "--detach")
    limits = {name: one["gpus"][0]["memory_limit"] for name, one in slices(station).items()}
    assert limits == {"llm-chat-1": 10 * GiB, "llm-embeddings-1": 3.5 * GiB}
    assert_capped(engine("exec", "llm-embeddings-1", *TOO_MUCH, check=False), "3.5 GiB")
    engine(*compose, "down")


@pytest.mark.parametrize("options", ["--mode=isolated", "--mode=overlap"])
@pytest.mark.parametrize("cleanenv", [[], ["--cleanenv"]], ids=["", "cleanenv"])
def test_apptainer_stays_in_the_slice(station, options, cleanenv):
    require((DEPS / "container-tools/bin/apptainer").exists(), "needs micromamba")
    binds = ",".join(f"{source}:{target}" for source, target in station.driver.items())
    # The job's own mounts come in both of the variables that Apptainer has for them.
    first, _, rest = binds.partition(",")
    line = (
        "env",
        f"APPTAINER_BIND={rest}",
        "apptainer",
        "exec",
        *cleanenv,
        station.root,
        *TOO_MUCH,
    )
    result = run(
        station, f"--memory 2G {options}", *line, uid=ALICE, env={"APPTAINER_BINDPATH": first}
    )
    assert_capped(result, "2 GiB")
    assert "ld.so" not in result.stderr and "WARNING" not in result.stderr, result.stderr


def test_apptainer_gets_no_ld_preload_and_can_still_write_to_an_image(station):
    require((DEPS / "container-tools/bin/apptainer").exists(), "needs micromamba")
    image = station.dir / "sandbox"
    station.run("sh", "-ec", f"cp -R {station.root} {image}; chown -R alice {image}", check=True)

    def start(*options):
        line = (
            "apptainer",
            "exec",
            "--no-home",
            *options,
            image,
            "sh",
            "-c",
            'echo "$LD_PRELOAD"',
            "-w",
        )
        return run(
            station, "--memory 2G", *line, uid=ALICE, env={"LD_PRELOAD": "libm.so.6"}, check=True
        )

    plain = start()
    assert plain.stdout == "libm.so.6\n" and "gpuslice" not in plain.stderr
    assert "use --writable-tmpfs" in start("--writable").stderr


def test_setup_can_be_repeated_and_undone_and_needs_root(station):
    station.path("/etc/enroot/hooks.d").mkdir(parents=True, exist_ok=True)

    def installed():
        return sorted(
            p.name for d in ("cdi", "enroot/hooks.d") for p in station.path(f"/etc/{d}").iterdir()
        )

    denied = station.run("gpuslice", "setup", "containers", uid=ALICE)
    assert denied.returncode == 1 and "sudo" in denied.stderr
    for _ in range(2):
        station.run("gpuslice", "setup", "containers", "--remove", check=True)
        assert installed() == []
    for _ in range(2):
        station.run("gpuslice", "setup", "containers", check=True)
        assert len(installed()) == 4


@pytest.mark.parametrize("has_hook", [False, True])
def test_enroot_stays_in_the_slice_as_runs_command_and_with_the_hook_in_a_script(station, has_hook):
    shutil.copy(ROOT / "tests/containers/enroot-stand-in", station.path("/usr/local/bin/enroot"))
    image = station.dir / f"enroot-{has_hook}"
    station.run("sh", "-ec", f"cp -R {station.root} {image}; chown -R alice {image}", check=True)
    shutil.rmtree(station.path("/etc/enroot"), ignore_errors=True)
    line = ["enroot", "start", str(image), *TOO_MUCH]
    if has_hook:
        station.path("/etc/enroot/hooks.d").mkdir(parents=True)
        station.run("gpuslice", "setup", "containers", check=True)
        assert "allocated 8 GiB" in station.run(*line, uid=ALICE, check=True).stdout
        line = ["sh", "-c", " ".join(line)]
    assert_capped(run(station, "--memory 2G", *line, uid=ALICE), "2 GiB")
