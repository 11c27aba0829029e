"""gpuslice metrics, printed and served."""

import contextlib
import getpass
import http.client
import json
import os
import re
import socket
import subprocess

import pytest
from support import BIN, BUILD, LIB, ROOT, GiB, Machine, require, wait_until
from support.agent import Agent, call, hold, start

PROMTOOL = BUILD / "deps/prometheus/usr/bin/promtool"
HOSTILE = 'a"b\\c\nd\x1b[2J} 1'
SPELT_OUT = r'a"b\c\x0ad\x1b[2J} 1'


def scrape(box):
    return box.run("gpuslice", "metrics", check=True).stdout


def parse(text):
    """(name, labels, value) for each sample."""
    samples = []
    for line in text.splitlines():
        if not line.startswith("#"):
            name, labels, value = re.fullmatch(r"gpuslice_(\w+)(?:\{(.*)\})? (\S+)", line).groups()
            pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*")', labels or "")
            samples.append((name, {key: json.loads(text) for key, text in pairs}, float(value)))
    return samples


def by_slice(text, metric):
    found = [(tags, value) for name, tags, value in parse(text) if name == metric]
    values = {(tags["slice"], tags["gpu"]): value for tags, value in found}
    assert len(values) == len(found)
    return values


def lease(box, name, labels):
    demand = {"memory": GiB, "mode": "isolated", "gpus": ["0"]}
    owner = {"uid": os.geteuid(), "gid": os.getegid()}
    request = {"key": name, "name": name, "demand": demand, "lease": owner, "labels": labels}
    assert call(box, "acquire", request=request)["type"] == "granted"


@pytest.fixture(scope="module")
def busy():
    """A machine on which every metric has a sample, but those of suspending."""
    with Machine(gpus="3x16GiB", context_memory=0) as box:
        overlap = "--mode overlap --gpu 2 --memory 4G"
        half = hold(box, f"--name half {overlap} --compute 50").init()
        half.alloc(GiB)
        half.try_alloc(4 * GiB)
        unlimited = hold(box, f"--name unlimited {overlap}").init()
        unlimited.free(unlimited.alloc(4 * GiB))
        unlimited.alloc(3 * GiB)
        isolated = "--mode isolated --memory 2G"
        hold(box, f"--name pair {isolated} --gpu 0,1").init(1).alloc(GiB)
        paced = f"gpuslice run --name paced {isolated} --gpu 1 --compute 30 --"
        box.popen(*paced.split(), "gpuslice-load", "--duration", "10m", "--kernel-time", "20ms")
        lease(box, HOSTILE, {})
        lease(box, "pod", {"namespace": "lab", "pod": "web-0", "container": "main"})
        lease(box, "step", {"job": "42", "user": "x", "a.b/c": HOSTILE, "__name__": "y", "": "z"})
        wait_until(lambda: "slice_time_busy" in scrape(box))
        start(box, "--wait")
        wait_until(lambda: "queue_length 1" in scrape(box))
        yield box


def test_there_is_one_series_for_each_slice_and_gpu(busy):
    text = scrape(busy)
    used = by_slice(text, "slice_memory_used_bytes")
    assert len(used) == 8
    assert (used["half", "2"], used["unlimited", "2"]) == (GiB, 3 * GiB)
    assert (used["pair", "0"], used["pair", "1"]) == (0, GiB)
    assert by_slice(text, "slice_memory_limit_bytes")["half", "2"] == 4 * GiB
    assert by_slice(text, "slice_memory_peak_bytes")["unlimited", "2"] == 4 * GiB
    assert by_slice(text, "slice_refused_allocations_total")["half", "2"] == 1


def test_an_unknown_value_is_absent_and_sms_are_apart_from_time(busy):
    text = scrape(busy)
    assert by_slice(text, "slice_sms_granted_ratio") == {("half", "2"): 0.5}
    assert by_slice(text, "slice_time_granted_ratio") == {("paced", "1"): 0.3}
    assert set(by_slice(text, "slice_time_busy_ratio")) == {
        ("pair", "0"),
        ("pair", "1"),
        ("paced", "1"),
    }
    assert [tags["gpu"] for name, tags, _ in parse(text) if name == "gpu_mps_running"] == ["2"]


def test_a_lost_gpu_has_no_figures_for_its_use(machine):
    box = machine(gpus="2x16GiB")
    scrape(box)
    box.set("gpu_lost.1=1")

    def values(gpu):
        return {name: value for name, tags, value in parse(scrape(box)) if tags.get("gpu") == gpu}

    wait_until(lambda: values("1")["gpu_healthy"] == 0)
    unknown = {"gpu_time_busy_ratio", "gpu_memory_unmanaged_bytes"}
    assert set(values("0")) - set(values("1")) == unknown


def test_a_schedulers_labels_are_on_every_series_of_its_slice(busy):
    samples = parse(scrape(busy))
    ours = {"gpu": "0", "uuid": busy.uuids()[0], "mode": "isolated", "user": getpass.getuser()}
    leases = {
        "pod": {"namespace": "lab", "pod": "web-0", "container": "main"},
        "step": {
            "lease_job": "42",
            "lease_user": "x",
            "a_b_c": SPELT_OUT,
            "lease___name__": "y",
            "lease_": "z",
        },
    }
    for name, labels in leases.items():
        found = [tags for _, tags, _ in samples if tags.get("slice") == name]
        assert found == [{"slice": name, **ours, **labels}] * 7


def test_a_name_stays_plain_text(busy):
    assert (SPELT_OUT, "0") in by_slice(scrape(busy), "slice_memory_used_bytes")


def test_promtool_accepts_the_text(busy):
    require(PROMTOOL.exists(), "needs promtool; run tools/install-deps test")
    result = busy.run(PROMTOOL, "check", "metrics", input=scrape(busy))
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_alerts_pass_their_tests_and_name_only_metrics_that_there_are(busy):
    require(PROMTOOL.exists(), "needs promtool; run tools/install-deps test")
    cases = ROOT / "tests/tools/alerts_test.yaml"
    busy.run(PROMTOOL, "test", "rules", cases, check=True)
    rules = (ROOT / "deploy/monitoring/alerts.yaml").read_text()
    assert set(re.findall(r"alert: (\w+)", rules)) == set(
        re.findall(r"alertname: (\w+)", cases.read_text())
    )
    assert set(re.findall(r"gpuslice_(\w+)", rules)) <= {name for name, _, _ in parse(scrape(busy))}


def test_a_users_counters_have_jobs_that_no_scrape_saw(machine):
    box = machine()
    for size in ("1G", "3G"):
        box.run("gpuslice", "run", "--memory=2G", "gpuslice-load", "--kernels=50", "--memory", size)
    totals = {name: value for name, tags, value in parse(scrape(box)) if set(tags) == {"user"}}
    assert totals["user_jobs_total"] == 2
    assert 0 < totals["user_used_gpu_seconds_total"] < totals["user_granted_gpu_seconds_total"]


def test_the_manual_lists_exactly_the_metrics_that_there_are(busy, machine):
    box = machine()
    hold(box, "--memory 1G --suspend-idle 1h").init()
    wait_until(lambda: "slice_idle_seconds{" in scrape(box))
    manual = (ROOT / "docs/reference/monitoring.md").read_text()
    listed = re.findall(r"^\| `gpuslice_(\w+)`", manual, re.M)
    assert set(listed) == {name for name, _, _ in parse(scrape(busy) + scrape(box))}


class Server:
    def __init__(self, box, address="127.0.0.1:0", *prefix):
        command = (*prefix, "gpuslice", "metrics", "--listen", address)
        self.process = box.popen(*command, stderr=subprocess.PIPE)
        host, port = re.search(r"http://(.+):(\d+)/", self.process.stderr.readline()).groups()
        self.address = (host, int(port))

    def ask(self, path="/metrics", method="GET", **options):
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=30)) as link:
            link.request(method, path, **options)
            response = link.getresponse()
            return response.status, response.getheader("Content-Type"), response.read().decode()


def test_listen_serves_the_machine_as_it_changes(machine):
    box = machine()
    server = Server(box)
    assert server.ask() == (200, "text/plain; version=0.0.4; charset=utf-8", scrape(box))
    job = hold(box, "--name newcomer")
    wait_until(lambda: 'slice="newcomer"' in server.ask("/metrics?x=1")[2])
    job.exit()
    wait_until(lambda: "newcomer" not in server.ask()[2])
    server.process.terminate()
    assert server.process.wait(30) == 0


def test_a_bare_port_is_on_loopback(busy):
    assert Server(busy, "0").address[0] == "127.0.0.1"


def test_other_requests_and_silent_clients_do_no_harm(busy):
    server = Server(busy)
    with socket.create_connection(server.address) as silent:
        silent.sendall(b"GET /metr")
        assert server.ask("/")[0] == 200
        assert server.ask("/other")[0] == 404
        assert server.ask(method="HEAD")[::2] == (200, "")
        assert server.ask(method="POST")[0] == 501
        with contextlib.suppress(ConnectionError):
            assert server.ask(headers={"X": "x" * 17_000})[0] in (400, 413)
        assert server.ask()[0] == 200


def test_it_serves_again_after_running_out_of_descriptors(busy):
    server = Server(busy, "0", "prlimit", "--nofile=16")
    crowd = [socket.create_connection(server.address) for _ in range(16)]
    assert "cannot accept a connection" in server.process.stderr.readline()
    for client in crowd:
        client.close()
    wait_until(lambda: server.ask()[0] == 200)


def test_with_no_agent_a_scrape_fails_and_says_why(machine):
    box = machine(nvml_init_failures=1_000_000)
    printed = box.run("gpuslice", "metrics")
    assert (printed.returncode, printed.stdout) == (1, "")
    server = Server(box)
    status, _, body = server.ask()
    assert (status, f"gpuslice: {body}") == (503, printed.stderr)
    box.set(nvml_init_failures=0)
    wait_until(lambda: server.ask()[0] == 200)


def test_a_stopped_system_agent_is_not_replaced_by_one_that_sees_no_slices(machine, tmp_path):
    box = machine()
    require(box.run("unshare", "--mount", "true").returncode == 0, "needs a mount namespace")
    agent = Agent(box, tmp_path)
    script = """mount -t tmpfs none /run && ln -s "$GPUSLICE_STATE_DIR" /run/gpuslice &&
                exec env -u GPUSLICE_STATE_DIR "$@" """
    server = Server(box, "127.0.0.1:0", "unshare", "--mount", "sh", "-c", script, "sh")
    assert server.ask()[0] == 200
    agent.end()
    wait_until(lambda: "no agent is running at /run/gpuslice" in server.ask()[2])
    assert server.ask()[0] == 503
    agent.start()
    wait_until(lambda: server.ask()[0] == 200)


@pytest.mark.parametrize("address", ["localhost", "127.0.0.1:70000", "::1:80", "http://[::1]:80"])
def test_a_bad_address_is_explained(machine, address):
    result = machine().run("gpuslice", "metrics", "--listen", address)
    assert result.returncode == 2
    assert f"'{address}' is not an address; write it as" in result.stderr


def test_a_port_in_use_is_named(busy):
    address = "{}:{}".format(*Server(busy).address)
    result = busy.run("gpuslice", "metrics", "--listen", address)
    assert result.returncode == 1
    assert f"cannot listen on {address}: Address already in use" in result.stderr


@pytest.mark.parametrize("program", [BIN / "gpuslice", LIB / "gpuslice/metrics-server"])
def test_http_costs_no_shared_library(program):
    dynamic = subprocess.check_output(["readelf", "--dynamic", program], text=True)
    needed = set(re.findall(r"NEEDED.*\[(lib\w+|ld)", dynamic))
    assert {"libc"} <= needed <= {"libc", "libm", "libdl", "libpthread", "ld"}
