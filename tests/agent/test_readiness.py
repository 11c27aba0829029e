"""Ready means that this very configuration is in force."""

import os
import signal

import pytest
from support import GiB, require_root, wait_until
from support.agent import Agent, agent_pid, call, daemon_pid, hold, is_alive, run, slices, start


def replicas(count):
    resource = f"{{name: nvidia.com/gpu, replicas: {count}}}"
    return f"version: v1\nsharing:\n  mps:\n    resources: [{resource}]\n"


def in_force(box):
    return call(box, "ask_configuration")["fingerprint"]


def test_ready_never_starts_an_agent(machine):
    box = machine()
    result = box.run("gpuslice", "ready", "--wait=200ms")
    assert result.returncode == 1 and "no agent is running" in result.stderr
    assert not (box.state_dir / "agent.sock").exists()


def test_ready_goes_by_meaning_and_says_what_differs(machine, tmp_path):
    box = machine()
    Agent(box, tmp_path, "gpuslice:\n  stopGrace: 1m\n").wait_until_ready()
    other = tmp_path / "other.json"
    other.write_bytes(b'\xef\xbb\xbf{"version": "v1",\r\n "gpuslice": {"stopGrace": "60"}}\r\n')
    box.run("gpuslice", "ready", "--config", other, check=True)
    other.write_text("gpuslice: {stopGrace: 5s}")
    result = box.run("gpuslice", "ready", "--config", other)
    assert result.returncode == 1
    assert all(word in result.stderr for word in ("gpuslice.stopGrace", "5s", "60s"))


def test_a_configmaps_swapped_link_is_noticed(machine, tmp_path):
    box = machine()
    for version, grace in (("a", 1), ("b", 2)):
        (tmp_path / version).mkdir()
        (tmp_path / version / "config.yaml").write_text(f"gpuslice: {{stopGrace: {grace}s}}")
    (tmp_path / "..data").symlink_to("a")
    (tmp_path / "config.yaml").symlink_to("..data/config.yaml")
    agent = Agent(box, tmp_path)
    agent.wait_until_ready()
    before = in_force(box)
    (tmp_path / "..data_tmp").symlink_to("b")
    (tmp_path / "..data_tmp").rename(tmp_path / "..data")
    agent.wait_until_ready()
    assert in_force(box) != before


def test_a_bad_file_is_named_and_leaves_the_old_one_in_force(machine, tmp_path):
    box = machine()
    agent = Agent(box, tmp_path, "gpuslice:\n  mode: overlap\n")
    agent.wait_until_ready()
    before = in_force(box)
    agent.reconfigure("gpuslice:\n  mdoe: isolated\n")
    wait_until(lambda: "mdoe" in agent.log(), "the complaint")
    assert f"{agent.config} line 2: gpuslice.mdoe" in agent.log()
    hold(box, "--memory 1G --name a")
    assert (slices(box)["a"]["mode"], in_force(box)) == ("overlap", before)

    second = box.run("gpusliced", "--config", agent.config)
    assert second.returncode == 1 and "mdoe" in second.stderr


@pytest.mark.parametrize(
    ("fault", "cause"), [("mps_absent", "is not on PATH"), ("mps_start_fails", "status 1")]
)
def test_nothing_is_in_force_while_mps_cannot_start(machine, tmp_path, fault, cause):
    require_root()
    box = machine(f"{fault}=1")
    agent = Agent(box, tmp_path, replicas(2))
    wait_until(lambda: cause in agent.ready().stderr, "the cause to be named")
    assert (agent.ready().returncode, in_force(box)) == (1, "")


def test_a_late_daemon_becomes_ready_unaided(machine, tmp_path):
    require_root()
    box = machine(gpus="2x16GiB", mps_socket_delay="5s")
    agent = Agent(box, tmp_path, replicas(2))
    agent.wait_until_ready()
    assert is_alive(daemon_pid(box, 0)) and is_alive(daemon_pid(box, 1))


def test_nothing_is_granted_as_the_new_configuration_until_it_is_enforced(machine, tmp_path):
    require_root()
    box = machine()
    agent = Agent(box, tmp_path, replicas(2))
    agent.wait_until_ready()
    old, daemon = in_force(box), daemon_pid(box)
    veteran = hold(box, "--memory 6G --mode overlap --name veteran").init()

    os.kill(daemon, signal.SIGSTOP)
    agent.reconfigure(replicas(4))
    wait_until(lambda: "applying configuration" in agent.log(), "the reload")
    new = agent.log().split("applying configuration ")[1].split()[0]
    newcomer = start(box, "--memory 1G --mode overlap --name newcomer")
    wait_until(lambda: call(box, "query")["queued"] == 1, "the request to be held")
    assert "has not yet answered" in agent.ready().stderr
    assert in_force(box) == old
    lease = {"key": "pod", "demand": {"memory": GiB}, "lease": {}, "fingerprint": new}
    assert "is not in force" in call(box, "acquire", request=lease)["cause"]

    os.kill(daemon, signal.SIGCONT)
    agent.wait_until_ready()
    assert newcomer.pid and in_force(box) == new
    assert [entry["fingerprint"] for entry in slices(box).values()] == [old, new]
    assert veteran.meminfo()[1] == 6 * GiB


def test_a_daemon_in_use_keeps_its_settings_and_holds_back_readiness(machine, tmp_path):
    require_root()
    box = machine()
    agent = Agent(box, tmp_path)
    job = hold(box, "--memory 1G --mode overlap").init()
    daemon = daemon_pid(box)
    agent.reconfigure("gpuslice: {mps: {multiUser: true}}")
    wait_until(lambda: "until its jobs end" in agent.ready().stderr, "the reason")
    assert job.try_alloc(4096) == 0
    assert run(box, "--memory 1G").returncode == 0
    job.exit()
    agent.wait_until_ready()
    assert not is_alive(daemon)


def test_an_agent_in_the_foreground_replaces_only_one_started_on_demand(machine, tmp_path):
    box = machine()
    hold(box, "--memory 1G --name a")
    on_demand = agent_pid(box)
    Agent(box, tmp_path)
    assert not is_alive(on_demand) and list(slices(box)) == ["a"]
    second = box.run("gpusliced")
    assert second.returncode == 1 and "already running" in second.stderr


def test_one_gpus_broken_mps_fails_ready_but_does_not_hold_back_the_others(machine, tmp_path):
    require_root()
    box = machine("mps_server_crashes.0=1", gpus="2x16GiB")
    agent = Agent(box, tmp_path, replicas(2))
    wait_until(lambda: in_force(box), "the configuration to be applied")
    assert "MPS on GPU 0 is not working" in agent.ready().stderr
    assert hold(box, "--share 1/2").uuids() == box.uuids()[1:]


def test_the_agent_names_its_features_and_refuses_a_request_that_needs_another(machine):
    box = machine()
    box.run("gpuslice", "ls", check=True)
    features = call(box, "ask_configuration")["features"]
    assert "queue_places" in features
    request = {"key": "k", "demand": {"memory": 1 << 30, "mode": "isolated"}}
    refused = call(box, "acquire", request={**request, "needs": [*features, "time_travel"]})
    assert "lacks the feature 'time_travel'" in refused["cause"]
    assert "slice" in call(box, "acquire", request={**request, "needs": features})


def test_an_agent_is_not_ready_while_no_gpu_answers(machine, tmp_path):
    box = machine()
    agent = Agent(box, tmp_path)
    box.set(gpu_lost=1)
    assert "NVML answers for no GPU" in agent.ready().stderr
    box.set(gpu_lost=0)
    agent.wait_until_ready()
