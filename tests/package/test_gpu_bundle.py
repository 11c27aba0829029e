"""The hardware suite's own promises. `make test` also runs all of its tests on the simulator."""

import json
import shutil
import subprocess
import sys

import pytest
from support import BUILD, GiB, wait_until
from support.agent import is_alive, on_gpu


@pytest.fixture
def bundle(dist, tmp_path):
    subprocess.run(["tar", "-xf", dist / "gpuslice-gpu-tests.tar.gz", "-C", tmp_path], check=True)
    return tmp_path / "gpuslice-gpu-tests"


def add_tests(bundle, source):
    (bundle / "tests/gpu/test_added.py").write_text(source)


def start(box, bundle, *options):
    env = {"PYTHON": sys.executable}
    return box.popen("./run", *options, env=env, cwd=bundle, stdout=subprocess.DEVNULL)


def report_of(bundle):
    return json.loads((bundle / "gpu-report.json").read_text())


def run(box, bundle, *options):
    return start(box, bundle, *options).wait(150), report_of(bundle)


def outcomes(report):
    return {test["name"].split("::")[1]: test["outcome"] for test in report["tests"]}


def test_the_bundle_is_small_enough_to_carry(dist):
    assert (dist / "gpuslice-gpu-tests.tar.gz").stat().st_size < 40_000_000


def test_every_unknown_is_answered_or_has_a_reason(machine, bundle):
    status, report = run(machine(context_memory="400MiB"), bundle, "-k", "what_a_context_takes")
    assert (status, report["version"], report["complete"]) == (0, 1, True)
    assert report["machine"]["gpu"]["name"] == "Simulated GPU"
    unknowns = report["unknowns"]
    assert unknowns.pop("context_size")["answer"] == 400 << 20
    assert all(entry["unanswered"] and "answer" not in entry for entry in unknowns.values())


def test_each_unknown_names_a_test_that_exists(bundle):
    suite = bundle / "tests/gpu"
    names = {}
    exec((suite / "unknowns.py").read_text(), names)
    tests = "".join(path.read_text() for path in suite.glob("test_*.py"))
    for _, source in names["UNKNOWNS"].values():
        assert f"def {source}(" in tests or source.startswith("not tried: ")


def test_a_library_that_limits_nothing_fails_the_suite(machine, bundle):
    shutil.copy(BUILD / "tests/libbroken_quota.so", bundle / "build/lib/libgpuslice-quota.so")
    box = machine()
    chosen = "(test_cap and not overlap) or show_the_slice or (lone_job and 20ms)"
    status, report = run(box, bundle, "-k", chosen)
    assert status == 1
    assert len(report["tests"]) >= 10
    assert "passed" not in outcomes(report).values()
    assert box.inspect()["gpus"][0]["memory_peak"] < 6 * GiB


def test_a_failure_or_a_hang_loses_no_other_result(machine, bundle):
    add_tests(
        bundle,
        """
def test_fails(record):
    record(figure=7)
    assert False
def test_hangs(node):
    node.job().eval("import time; time.sleep(600)")
def test_goes_on(node):
    node.job().init()
""",
    )
    box = machine()
    status, report = run(box, bundle, "-k", "test_added", "--test-limit", "8")
    assert status == 1
    expected = {"test_fails": "failed", "test_hangs": "failed", "test_goes_on": "passed"}
    assert outcomes(report) == expected
    assert report["tests"][0]["figures"] == {"figure": 7}
    assert "had not ended after 8 s" in report["tests"][1]["reason"]


def test_a_killed_run_leaves_its_report_so_far(machine, bundle):
    add_tests(bundle, "import time\ndef test_first(): pass\ndef test_second(): time.sleep(600)\n")
    suite = start(machine(), bundle, "-k", "test_added")
    path = bundle / "gpu-report.json"
    wait_until(lambda: path.exists() and len(report_of(bundle)["tests"]) == 2, "the second test")
    suite.kill()
    assert not report_of(bundle)["complete"]
    assert outcomes(report_of(bundle)) == {"test_first": "passed", "test_second": "unfinished"}


def test_what_would_start_after_the_time_limit_is_skipped(machine, bundle):
    _, report = run(machine(), bundle, "--time-limit", "1")
    assert set(outcomes(report).values()) == {"skipped"}
    assert "--time-limit" in report["unknowns"]["context_size"]["unanswered"]


def test_an_mps_client_that_hangs_with_work_in_flight_is_not_killed(machine, bundle):
    add_tests(
        bundle,
        """
def test_leaves_work(node):
    job = node.job(*node.slice("--memory 2G --mode overlap")).init()
    job.launch(job.kernel(), 600 * 10**9)
    job.start("cuCtxSynchronize")
""",
    )
    box = machine()
    _, report = run(box, bundle, "-k", "test_added")
    (left,) = report["left_running"]
    assert is_alive(left["pid"])
    assert [client["pid"] for client in on_gpu(box, "mps_client")] == [left["pid"]]


def test_a_neighbour_that_has_nearly_all_of_the_gpu_is_left_in_peace(machine, bundle):
    box = machine()
    neighbour = box.job().init()
    neighbour.alloc(13 * GiB)
    status, report = run(box, bundle)
    assert status == 0
    assert "other programs" in report["tests"][0]["reason"]
    neighbour.alloc(GiB)
    assert [process["pid"] for process in on_gpu(box, "program")] == [neighbour.pid]
    assert not on_gpu(box, "mps_server")
    assert box.inspect()["gpus"][0]["compute_mode"] == "default"


def test_the_emptiest_allowed_gpu_is_used(machine, bundle):
    add_tests(bundle, "def test_which(node, record): record(uuid=node.job().uuids())")
    box = machine(gpus="1x80GiB,1x16GiB,1x24GiB")
    box.env["CUDA_VISIBLE_DEVICES"] = "1,2"
    for options, index in (((), 2), (("--gpu", box.uuids()[1][:12]), 1)):
        _, report = run(box, bundle, "-k", "test_added", *options)
        assert report["tests"][0]["figures"] == {"uuid": [box.uuids()[index]]}


def test_with_no_gpu_it_says_so(machine, bundle):
    variables = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = machine().run("./run", env=variables, cwd=bundle)
    assert done.returncode == 3
    assert "no GPU can be used: cuInit returned 100" in done.stdout
