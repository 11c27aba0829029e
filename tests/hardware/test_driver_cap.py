"""The driver's own cap, on the kernel's cgroups and the simulator's driver."""

import json
import re
import signal
from pathlib import Path

import pytest
from hardware.cgroups import WITH_CAPS, inside, is_seen_by_driver, scratch_cgroup, show_to_driver
from support import BUILD, ROOT, GiB, Out, require, wait_until
from support.agent import Agent, call, gpu, kill, ls, refusal, slices

OOM = 2
NO_LIBRARY = ("env", "-u", "LD_PRELOAD")
either_backend = pytest.mark.parametrize("backend", ["dmem", "misc"])


class Node:
    def __init__(self, box, agent, top):
        self.box, self.agent, self.top = box, agent, top

    def line(self, cgroup, options):
        """The words before a job's command."""
        words = f"gpuslice run --name job --mode isolated {options} --".split()
        return [*inside(self.top / cgroup), *words]

    def start(self, cgroup, options="--memory 4G", *prefix):
        job = self.box.job(*self.line(cgroup, options), *prefix)
        assert job.pid
        return job

    def keep_company(self, cgroup):
        neighbour = self.box.popen(*inside(self.top / cgroup), "sleep", "1000")
        wait_until((self.top / cgroup / "cgroup.procs").read_text, "the neighbour")
        return neighbour

    def caps(self):
        """What the driver really keeps, by cgroup."""
        paths = {path.stat().st_ino: path for path in self.top.glob("**")}
        found = {}
        for cap in self.box.inspect()["gpus"][0].get("caps", []):
            if cap["soft"] == cap["hard"] and is_seen_by_driver(paths[cap["cgroup"]]):
                found[str(paths[cap["cgroup"]].relative_to(self.top))] = cap["hard"]
        return found

    def wait_until_clear(self):
        wait_until(lambda: not slices(self.box), "the slice to be freed")
        assert not any("caps" in gpu for gpu in self.box.inspect()["gpus"])
        assert not list(self.top.glob("**/gpuslice-*"))


@pytest.fixture
def node(machine, tmp_path):
    with scratch_cgroup() as top:

        def make(setting="true", *settings, **knobs):
            box = machine(*settings, **{"driver_version": WITH_CAPS, **knobs})
            return Node(box, Agent(box, tmp_path, f"gpuslice: {{driverCap: {setting}}}"), top)

        yield make


def set_cap(on, cgroup, size):
    """As somebody else would."""
    show_to_driver(on.top / cgroup)
    other = on.box.job()
    other.eval(f"path = ctypes.c_char_p({bytes(on.top / cgroup)!r})")
    path = other.eval("ctypes.cast(path, ctypes.c_void_p).value")
    limits = Out("QQQ", path, size or 0, size or 2**64 - 1)
    other.ok("nvmlDeviceSetMemoryLimits_v1", other.nvml_device(), limits)


def cgroup_of(pid):
    return Path(Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::")[2].strip()).name


@either_backend
def test_a_job_that_drops_the_library_is_held_by_its_own_cgroup(backend, node):
    on = node(cgroup_backend=backend)
    job = on.start("own.service", "--memory 4G", *NO_LIBRARY)
    assert on.caps() == {"own.service": 4 * GiB}
    job.init()
    assert (job.try_alloc(3 * GiB), job.try_alloc(GiB)) == (0, OOM)
    assert slices(on.box)["job"]["enforced_by"] == ["library", "driver"]
    assert "job: enforced by library, driver" in on.box.run("gpuslice", "doctor").stdout
    job.exit()
    on.wait_until_clear()


def test_a_job_that_drops_the_library_has_its_slice_and_nothing_on_another_gpu(node):
    on = node(gpus="2x16GiB")
    job = on.start("own", "--memory 2G --gpu 1", *NO_LIBRARY).init()
    assert (job.try_alloc(GiB), job.try_alloc(GiB)) == (0, OOM)
    assert [one["memory_held"] > GiB for one in on.box.inspect()["gpus"]] == [False, True]
    job.exit()
    on.wait_until_clear()
    load = [*NO_LIBRARY, "CUDA_VISIBLE_DEVICES=0", "gpuslice-load", "--kernels=1"]
    assert "OUT_OF_MEMORY" in on.box.run(*on.line("own", "--memory 2G --gpu 1"), *load).stderr
    on.wait_until_clear()


def test_a_static_program_is_told_its_gpu_by_uuid_and_any_other_by_number(node):
    on = node(gpus="2x16GiB")
    static = [BUILD / "deps/kubernetes-runtime/bin/busybox", "env"]
    for cgroup, program, gpus in (("one", static, on.box.uuids()[1]), ("two", ["env"], "0")):
        told = on.box.run(*on.line(cgroup, "--memory 2G --gpu 1"), *program).stdout
        assert f"CUDA_VISIBLE_DEVICES={gpus}" in told.splitlines()


def test_run_says_what_holds_a_command_that_drops_the_library(node):
    on = node()
    result = on.box.run(*on.line("own", "--memory 2G"), *NO_LIBRARY, "true", check=True)
    assert "only the driver's cap on memory can hold" in result.stderr


def test_each_line_of_a_batch_has_its_cap_on_its_own_gpu(node, tmp_path):
    on = node(gpus="2x16GiB")
    load = "env -u LD_PRELOAD gpuslice-load --kernels=1 --memory"
    (tmp_path / "lines").write_text(f"A=1 {load}=1G 2>&1\n{load}=2G\n")
    words = ["gpuslice", "batch", "--gpu=1", "--memory=2G", "--mode=isolated", "--json", "lines"]
    result = on.box.run(*inside(on.top / "session.scope"), *words, cwd=tmp_path)
    assert [line["exit_status"] for line in json.loads(result.stdout)["lines"]] == [0, 1]
    on.wait_until_clear()


@pytest.mark.parametrize("setting", ["true", "wherePossible"])
def test_a_command_is_not_granted_what_anothers_cap_on_its_cgroup_would_deny(setting, node):
    on = node(setting, gpus="2x16GiB")
    on.start("own.scope", "--memory 2G --gpu 0")
    for options in (["--memory=2G"], ["--gpu=1"]):
        second = on.box.run(*inside(on.top / "own.scope"), "gpuslice", "run", *options, "true")
        assert "in the cgroup of slice 'job'" in refusal(second)


@pytest.mark.parametrize("fault", ["xid.1=79", "gpu_lost.0=1", "gpu_lost.1=1"])
def test_no_cap_outlasts_both_its_slice_and_a_gpus_fault(fault, node):
    on = node(gpus="2x16GiB")
    job = on.start("own.service", "--memory 2G --gpu 0")

    def has_struck():
        on.box.set(fault)  # Until the agent has subscribed, an Xid is not heard.
        return not all(one["healthy"] for one in ls(on.box)["gpus"])

    def caps():
        return sum("caps" in one for one in on.box.inspect()["gpus"])

    wait_until(has_struck, "the fault")
    job.exit()
    wait_until(lambda: not slices(on.box), "the slice to be freed")
    assert caps() == fault.count("lost")
    on.box.set(gpu_lost=0)
    wait_until(lambda: caps() == 0, "the last cap to come off")


def test_a_gpu_that_hangs_keeps_neither_a_slice_nor_a_request_from_another(node):
    on = node(gpus="2x16GiB")
    job = on.start("own", "--memory 12G --gpu 0")
    on.box.set("nvml_hangs.1=1")
    job.exit()
    on.start("next", "--memory 12G --gpu 0 --wait")
    on.box.set("nvml_hangs.1=0")
    wait_until(lambda: on.caps() == {"next": 12 * GiB}, "the first cap to come off")


def test_a_request_that_can_have_no_cap_neither_waits_nor_has_others_suspended(node):
    on = node()
    on.start("own", "--memory 12G --suspendable").init()
    on.keep_company("shared.service")
    for options in ("--wait", "--priority high"):
        words = f"gpuslice run --memory 12G --mode isolated {options} -- true".split()
        assert "is a service's" in refusal(on.box.run(*inside(on.top / "shared.service"), *words))
    assert [(name, one["suspensions"]) for name, one in slices(on.box, "--all").items()] == [
        ("job", 0)
    ]


def test_a_job_has_the_name_and_room_of_one_whose_cap_is_still_coming_off(node):
    on = node(cgroup_cap_time="200ms")
    for cgroup in ("one", "two", "two"):
        on.box.run(*on.line(cgroup, "--memory 12G"), "true", check=True)


def test_a_job_keeps_its_cap_through_a_suspension(node):
    on = node()
    job = on.start("own", "--memory 4G --suspendable").init()
    job.alloc(3 * GiB)
    on.box.run("gpuslice", "suspend", "job", check=True)
    on.box.run("gpuslice", "resume", "job", check=True)
    assert on.caps() == {"own": 4 * GiB}
    assert (job.try_alloc(GiB // 2), job.try_alloc(GiB)) == (0, OOM)


@pytest.mark.parametrize("has_company", [False, True])
def test_an_administrators_cap_is_neither_replaced_nor_left(has_company, node):
    on = node(gpus="2x16GiB", cgroup_backend="misc")
    (on.top / "held").mkdir()
    if has_company:
        on.keep_company("held")
    set_cap(on, "held", 2 * GiB)
    told = refusal(on.box.run(*on.line("held", "--memory 8G --gpu 1"), "true"))
    assert "already has a cap of 2 GiB on GPU 0" in told
    wait_until(lambda: not slices(on.box), "the slice to be freed")
    assert on.caps() == {"held": 2 * GiB}


def test_a_whole_gpu_does_not_shrink_into_a_slice_with_no_cap(node):
    on = node()
    on.start("own", "")
    assert "cannot gain" in on.box.run("gpuslice", "set", "job", "--memory=2G").stderr


def test_the_library_refuses_first(node):
    on = node()
    load = ["gpuslice-load", "--memory=4G"]
    result = on.box.run(*on.line("own", "--memory 4G"), *load)
    assert result.returncode == 1 and "(slice job)" in result.stderr


def test_a_job_that_shares_its_cgroup_gets_one_beside_it_which_goes_with_it(node):
    on = node()
    on.keep_company("session.scope")
    job = on.start("session.scope")
    assert on.caps() == {cgroup_of(job.pid): 4 * GiB}
    assert cgroup_of(job.pid).startswith("gpuslice-")
    orphan = job.eval("import subprocess; subprocess.Popen(['sleep', '1000'], stdout=-3).pid")
    job.exit()
    on.wait_until_clear()
    assert cgroup_of(orphan) == "session.scope"


def test_a_cgroup_that_outlasts_its_slice_and_its_origin_goes_once_it_is_empty(node):
    on = node()
    neighbour = on.keep_company("session.scope")
    job = on.start("session.scope")
    orphan = job.eval("import subprocess; subprocess.Popen(['sleep', '1000'], stdout=-3).pid")
    kill(neighbour.pid)
    (on.top / "session.scope").rmdir()
    job.exit()
    wait_until(lambda: not slices(on.box), "the slice to be freed")
    assert cgroup_of(orphan).startswith("gpuslice-") and not on.caps()
    kill(orphan)
    on.keep_company("later.scope")
    on.start("later.scope").exit()
    on.wait_until_clear()


@pytest.mark.parametrize(
    ("knobs", "cgroup", "reason"),
    [
        ({}, "shared.service", "cannot leave .* which is a service's.*systemd-run --user --scope"),
        ({"driver_version": 13020}, "shared", "needs driver 615"),
        ({"cgroup_backend": "none"}, "shared", "Not Supported"),
        ({"cgroup_caps_lost": 1}, "shared", "reads back as none"),
        ({"mig": "8GiB"}, "shared", "none for MIG"),
        ({"unified": "integrated"}, "shared", "integrated"),
    ],
)
def test_a_cap_that_cannot_be_applied_refuses_the_grant_or_is_told(knobs, cgroup, reason, node):
    on = node(**knobs)
    on.keep_company(cgroup)
    assert re.search(reason, refusal(on.box.run(*on.line(cgroup, "--memory 4G"), "true")))
    on.wait_until_clear()
    assert on.box.run(*on.line(cgroup, ""), "true").returncode == 0  # A whole GPU needs none.

    on.agent.reconfigure("gpuslice: {driverCap: wherePossible}")
    on.agent.wait_until_ready()
    job = on.start(cgroup)
    status = slices(on.box)["job"]
    assert "driver" not in status["enforced_by"] and cgroup_of(job.pid) == cgroup
    assert re.search(reason.partition(".*systemd")[0], status["warnings"][0])


@either_backend
def test_the_cap_follows_set_and_a_job_down(backend, node):
    on = node(cgroup_backend=backend)
    job = on.start("own").init()
    on.box.run("gpuslice", "set", "job", "--memory=8G", check=True)
    assert on.caps() == {"own": 8 * GiB}
    block = job.alloc(6 * GiB)
    on.box.run("gpuslice", "set", "job", "--memory=2G", check=True)
    assert on.caps() == {"own": on.box.held(pid=job.pid)}
    job.free(block)
    wait_until(lambda: on.caps() == {"own": 2 * GiB}, "the cap to follow the job down")


def test_a_cap_that_somebody_takes_off_is_put_back(node):
    on = node()
    on.start("own")
    set_cap(on, "own", None)
    wait_until(lambda: on.caps() == {"own": 4 * GiB}, "the cap to be back")


def test_the_next_agent_clears_the_cap_of_a_job_that_ended_after_a_crash(node):
    on = node()
    on.keep_company("session.scope")
    job = on.start("session.scope")
    on.agent.end(signal.SIGKILL)
    job.exit()
    assert list(on.caps().values()) == [4 * GiB]
    on.agent.config.write_text("version: v1")  # Even if it has been turned off since.
    on.agent.start()
    on.wait_until_clear()


def test_a_job_that_missed_its_answer_in_a_crash_is_granted_the_same_cap_again(node):
    on = node()
    on.keep_company("session.scope")
    job = on.box.job(*inside(on.top / "session.scope"))
    request = {"key": "once", "demand": {"memory": 4 * GiB, "mode": "isolated"}}
    line = json.dumps({"version": 1, "type": "acquire", "request": request}) + "\n"

    def ask():
        job.eval("import socket; agent = socket.socket(socket.AF_UNIX)")
        job.eval(f"agent.connect('{on.box.state_dir}/agent.sock'); agent.send({line.encode()})")
        return json.loads(job.eval("agent.makefile().readline()"))["slice"]["id"]

    first = ask()
    job.eval("import subprocess; subprocess.Popen(['sleep', '1000'], stdout=-3).pid")
    on.agent.end(signal.SIGKILL)
    on.agent.start()
    assert ask() == first
    assert on.caps() == {cgroup_of(job.pid): 4 * GiB}


def make_pod(on, number=1):
    """Its UID, and its cgroup as kubelet's systemd driver names it."""
    uid = on.top.name.rpartition(".")[2].replace("_", "x") + f"-1-{number}"
    cgroup = f"kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice"
    (on.top / cgroup).mkdir(parents=True)
    return uid, cgroup


def acquire(on, key, gib, uid):
    lease = {"any_user": True, "pod": uid}
    demand = {"memory": gib * GiB, "mode": "isolated"}
    return call(on.box, "acquire", request={"key": key, "demand": demand, "lease": lease})


def test_a_pods_cap_leaves_room_for_slices_with_none_that_may_be_in_it(node):
    on = node("false")
    uid, pod = make_pod(on)
    acquire(on, "earlier", 2, uid)
    acquire(on, "another pod's", 1, "other")
    on.agent.reconfigure("gpuslice: {driverCap: wherePossible}")
    on.agent.wait_until_ready()
    acquire(on, "capped", 3, uid)
    assert on.caps() == {pod: 5 * GiB}
    acquire(on, "named claim", 4, "")
    wait_until(lambda: on.caps() == {pod: 9 * GiB}, "the cap to rise")
    call(on.box, "release", key="capped")
    wait_until(lambda: not on.caps(), "the cap to come off")


def test_pods_whose_cgroups_go_before_their_slices_do_no_harm(node):
    on = node()
    for number in range(70):  # more than the simulator has records for
        uid, pod = make_pod(on, number)
        assert acquire(on, uid, 1, uid)["type"] == "granted"
        (on.top / pod).rmdir()
        call(on.box, "release", key=uid)


def test_a_pods_cap_is_the_sum_of_its_containers(node):
    on = node()
    uid, pod = make_pod(on)
    assert [acquire(on, "one", 2, uid)["type"], acquire(on, "two", 3, uid)["type"]] == [
        "granted"
    ] * 2
    assert on.caps() == {pod: 5 * GiB}
    assert "no cgroup v2 is named for pod lost" in acquire(on, "three", 1, "lost")["cause"]
    call(on.box, "release", key="one")
    wait_until(lambda: on.caps() == {pod: 3 * GiB}, "the cap to fall")
    call(on.box, "release", key="two")
    on.wait_until_clear()


def test_ls_and_doctor_say_why_a_gpu_can_have_no_cap(node):
    on = node(driver_version=13020)
    assert gpu(on.box)["why_no_driver_cap"] == "it needs driver 615 or later"
    doctor = on.box.run("gpuslice", "doctor")
    assert doctor.returncode == 1 and "615 or later; so it is granted only whole" in doctor.stdout
    on.agent.reconfigure("version: v1")
    wait_until(lambda: "why_no_driver_cap" not in gpu(on.box), "the cap to be off")


def test_the_self_test_checks_the_cap(node):
    def verdict():
        words = ["gpuslice", "selftest", "--json", "--only=driver-cap"]
        result = on.box.run(*inside(on.top / "session.scope"), *words)
        return json.loads(result.stdout)["gpus"][0]["checks"][0]["verdict"]

    on = node()
    assert verdict() == "pass"
    on.box.set(cgroup_caps_lost=1)
    assert verdict() == "fail"


def test_the_calls_are_declared_as_nvidias_python_bindings_have_them():
    bindings = BUILD / "deps/pytorch/pynvml.py"
    require(bindings.exists(), "needs make frameworks")
    header = re.sub(r"//.*", "", (ROOT / "src/abi/limits_nvml.h").read_text())
    types = {"const char*": "c_char_p", "unsigned long long": "c_ulonglong"}
    structures = re.findall(r"struct (\w+) \{(.*?)\};", header, re.S)
    assert len(structures) == 2
    for name, body in structures:
        theirs = bindings.read_text().partition(f"class c_{name}(")[2].partition("]")[0]
        ours = [(field, types[kind]) for kind, field in re.findall(r"  (.*) (\w+);", body)]
        assert ours == re.findall(r'\("(\w+)", (\w+)\)', theirs)
