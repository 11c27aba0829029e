"""The plugin between a real agent and a fake kubelet."""

import contextlib
import json
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from kubernetes.fake_kubelet import Container, Kubelet, Refused
from kubernetes.nvidia_specs import CONTROL_NODES, OPERATORS_SPEC, TOOLKITS_SPEC, operators_spec
from support import ROOT, GiB, Machine, MiB, require_root, wait_until
from support.agent import Agent, daemon_pid, gpu, hold, is_alive, slices

GPU, SHARED, MEMORY = "nvidia.com/gpu", "nvidia.com/gpu.shared", "gpuslice.io/memory-gib"
SLICE, LIBRARY = "/run/gpuslice-slice", "/run/gpuslice-lib/libgpuslice-quota.so"
OUT_OF_MEMORY = 2
USABLE = 16 * GiB - 256 * MiB
UNDER_MPS = USABLE - 32 * MiB


def sharing(method, replicas, more=""):
    resources = f"resources: [{{name: nvidia.com/gpu, replicas: {replicas}}}]"
    return f"sharing: {{{method}: {{{resources}, {more}}}}}\n"


class Node:
    def __init__(self, box, directory, config, keeper):
        self.box, self.directory = box, directory
        self.files = directory / "plugin"
        self.host = directory / "host"
        if keeper:
            box.env["GPUSLICE_MPS_KEEPER"] = f"{box.state_dir}/keeper.sock"
            self.keeper = self.spawn("keeper", env={"HOME_OF_DAEMONS": "keeper"})
        self.agent = Agent(box, directory, config)
        self.kubelet = Kubelet(directory / "kubelet")
        self.start_plugin()

    def spawn(self, *arguments, **options):
        with (self.directory / "log").open("a") as log:
            command = ["gpuslice-kubernetes", *arguments, "--directory", self.files]
            command += ["--host-root", self.host]
            return self.box.popen(*command, stderr=log, **options)

    def log(self):
        return (self.directory / "log").read_text()

    def put(self, path, text=""):
        """A file of the host's."""
        draft, file = self.directory / "draft", self.host / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text)
        draft.rename(file)

    def gpu_spec(self):
        file = self.host / "var/run/cdi/k8s.gpuslice.io-gpu.json"
        return file.exists() and json.loads(file.read_text())

    def start_plugin(self):
        self.plugin = self.spawn("plugin", "--kubelet-directory", self.directory / "kubelet")

    def kill_plugin(self):
        self.plugin.kill()
        wait_until(lambda: not self.kubelet.devices, "the plugin's streams to end")

    def has_free(self, count, resource=GPU):
        def is_so():
            return resource in self.kubelet.devices and len(self.kubelet.free(resource)) == count

        wait_until(is_so, f"{count} free of {resource}")

    def admit(self, pod, resource=GPU, count=1):
        wait_until(lambda: len(self.kubelet.free(resource)) >= count, f"{count} of {resource}")
        return self.kubelet.admit(pod, resource, count)

    def start(self, container):
        """Variables stand in for the mounts, which test_cluster.py covers."""
        self.kubelet.prepare(container)
        stand_ins = {"LD_PRELOAD": LIBRARY, "GPUSLICE_SLICE": SLICE}
        mounted = {name: container.mounts.get(path) for name, path in stand_ins.items()}
        container.job = self.box.job(env={**container.env, **mounted}).init()
        return container.job

    def mount(self, container):
        """Starts it as a process that only has its slice mounted, until its stdin closes."""
        self.kubelet.prepare(container)
        script = 'mount --bind "$0" /mnt && echo && exec cat'
        command = ["unshare", "--mount", "sh", "-c", script, container.mounts[SLICE]]
        process = self.box.popen(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdout.readline()
        return process

    def run(self, pod, resource=GPU, count=1):
        container = self.admit(pod, resource, count)
        self.start(container)
        return container

    def delete(self, container):
        container.job.exit()
        self.kubelet.containers.remove(container)


def size_of(container):
    return container.job.meminfo()[1]


@pytest.fixture
def node():
    require_root()
    with contextlib.ExitStack() as stack:

        def make(config, keeper=False, **knobs):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            made = Node(stack.enter_context(Machine(**knobs)), directory, config, keeper)
            stack.callback(made.kubelet.stop)
            stack.callback(lambda: print(made.agent.log(), made.log(), sep="\n"))
            return made

        yield make


def test_with_no_sharing_gpus_are_offered_whole_and_their_containers_left_alone(node):
    node = node("version: v1", gpus="3x16GiB")
    container = node.run("pair", count=2)
    uuids = node.box.uuids()
    assert set(node.kubelet.devices[GPU]) == set(uuids)
    assert container.env == {"NVIDIA_VISIBLE_DEVICES": ",".join(uuids[:2])}
    assert list(container.mounts) == ["/run/gpuslice-lease"]
    assert [grant["uuid"] for grant in slices(node.box)["team/pair/main"]["gpus"]] == uuids[:2]


def test_mps_replicas_have_nvidias_names_and_are_real_slices(node):
    node = node(sharing("mps", 4, "renameByDefault: true"), gpus="2x16GiB")
    first, second = node.run("a", SHARED), node.run("b", SHARED)
    uuids = node.box.uuids()
    assert set(node.kubelet.devices[SHARED]) == {f"{u}::{n}" for u in uuids for n in range(4)}
    assert (first.job.uuids(), second.job.uuids()) == (uuids[:1], uuids[1:])
    assert size_of(first) == UNDER_MPS // 4
    assert first.job.try_alloc(4 * GiB) == OUT_OF_MEMORY
    assert "/dev/shm" not in first.mounts
    assert first.mounts["/etc/ld-nix.so.preload"] == first.mounts["/etc/ld.so.preload"]
    with pytest.raises(Refused, match=r"only one nvidia\.com/gpu\.shared"):
        node.admit("c", SHARED, 2)


def test_a_program_without_the_library_still_has_the_limit_of_mps(node):
    node = node(sharing("mps", 4))
    job = node.box.job(env=node.run("a").env).init()
    assert (job.try_alloc(5 * GiB), job.try_alloc(GiB)) == (OUT_OF_MEMORY, 0)


def test_several_replicas_make_one_larger_slice_where_that_is_allowed(node):
    node = node(sharing("mps", 4, "failRequestsGreaterThanOne: false"), gpus="2x16GiB")
    assert size_of(node.run("a", count=3)) == UNDER_MPS * 3 // 4


def test_time_slices_are_uncapped_and_a_greedy_one_keeps_no_other_out(node):
    node = node(sharing("timeSlicing", 4))
    greedy = node.run("greedy")
    greedy.job.alloc(14 * GiB)
    assert size_of(node.run("next")) == USABLE
    assert "mps" not in gpu(node.box)


@pytest.mark.parametrize(
    "config",
    [
        sharing("timeSlicing", 4) + "gpuslice: {kubernetes: {capTimeSlices: true}}",
        sharing("mps", 4) + "gpuslice: {mode: isolated}",
    ],
    ids=["timeSlicing", "isolated"],
)
def test_replicas_can_be_enforced_without_mps(node, config):
    node = node(config, mps_absent=1)
    container = node.run("a")
    assert size_of(container) == USABLE // 4
    assert slices(node.box)["team/a/main"]["gpus"][0]["compute_limit"] == 25
    page = f"{node.box.state_dir}/turns/{node.box.uuids()[0]}"
    assert container.mounts[page] == page


def test_nvidias_flags_and_the_shm_setting_shape_the_container(node):
    flags = "deviceListStrategy: volume-mounts, deviceIDStrategy: index"
    flags = f"flags: {{plugin: {{{flags}, sharedDevicesAllocationPolicy: packed}}}}\n"
    shm = "gpuslice: {kubernetes: {mountMpsShm: true}}"
    node = node(sharing("mps", 2) + flags + shm, gpus="2x16GiB")
    for container in node.admit("a"), node.admit("b"):
        assert container.env["NVIDIA_VISIBLE_DEVICES"] == "/var/run/nvidia-container-devices"
        assert container.mounts["/var/run/nvidia-container-devices/0"] == "/dev/null"
        assert container.mounts["/dev/shm"] == "/dev/shm"


def test_under_the_operator_each_gpu_is_a_cdi_device_that_follows_the_driver(node):
    flags = "flags: {plugin: {deviceListStrategy: volume-mounts}}\n"
    node = node(sharing("timeSlicing", 2) + flags, gpus="2x16GiB", minor_order="reversed")
    node.put(f"/var/run/cdi/{OPERATORS_SPEC}", operators_spec("/old", gpus=2))
    spec = wait_until(node.gpu_spec, "our spec")
    first, second = node.box.uuids()
    nodes = {d["name"]: d["containerEdits"]["deviceNodes"] for d in spec["devices"]}
    assert {uuid: [n["path"] for n in its] for uuid, its in nodes.items()} == {
        first: ["/dev/nvidia1", *CONTROL_NODES],
        second: ["/dev/nvidia0", *CONTROL_NODES],
    }
    assert "NVIDIA_VISIBLE_DEVICES=void" in spec["containerEdits"]["env"]
    hook = {"hookName": "createContainer", "path": "/bin/true", "args": ["true", "595"]}
    assert spec["containerEdits"]["hooks"] == [{**hook, "timeout": 60}]

    node.put(f"/var/run/cdi/{OPERATORS_SPEC}", operators_spec("/new", gpus=2))
    wait_until(lambda: "/new/libcuda" in str(node.gpu_spec()), "the new driver's files")
    container = node.admit("a")
    name = f"k8s.gpuslice.io/gpu={first}"
    assert [device.name for device in container.answer.cdi_devices] == [name]
    assert dict(container.answer.annotations) == {"cdi.k8s.io/gpuslice_gpus": name}
    assert not any("nvidia-container-devices" in path for path in container.mounts)

    (node.host / "var/run/cdi/k8s.gpuslice.io-gpu.json").unlink()
    wait_until(node.gpu_spec, "our spec to be written again")


def test_a_cdi_strategy_offers_only_gpus_that_nvidias_spec_has(node):
    flags = "deviceListStrategy: cdi-annotations, cdiAnnotationPrefix: nvidia.cdi.k8s.io/"
    node = node(f"flags: {{plugin: {{{flags}}}}}", gpus="2x16GiB")
    wait_until(lambda: "run 'nvidia-ctk cdi generate" in node.log(), "the reason")
    node.has_free(0)
    node.put("/etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu\ndevices: [")
    wait_until(lambda: "CDI spec cannot be read" in node.log(), "the reason")
    node.put("/etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu\ndevices: 3")
    wait_until(lambda: "is not a CDI spec" in node.log(), "the reason")

    second = node.box.uuids()[1]
    node.put("/etc/cdi/nvidia.yaml", TOOLKITS_SPEC.format(uuid=second))
    container = node.admit("a")
    assert node.kubelet.healthy(GPU) == {second} and "does not have it" in node.log()
    assert (container.env, list(container.answer.cdi_devices)) == ({}, [])
    assert dict(container.answer.annotations) == {
        "nvidia.cdi.k8s.io/gpuslice_gpus": f"k8s.gpuslice.io/gpu={second}"
    }
    spec = node.gpu_spec()
    card = {"path": "/dev/dri/card2", "major": 226, "minor": 2, "fileMode": 432}
    assert spec["devices"][0]["containerEdits"]["deviceNodes"][1] == card
    assert spec["containerEdits"]["env"] == ["NVIDIA_VISIBLE_DEVICES=void"]


def test_pass_device_specs_passes_the_nodes_that_the_host_has(node):
    flags = "flags: {nvidiaDriverRoot: /run/nvidia/driver/, plugin: {passDeviceSpecs: true}}"
    node = node(flags, gpus="2x16GiB", minor_order="reversed")
    for name in "nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm":
        node.put(f"/run/nvidia/driver/dev/{name}")
    passed = {
        (d.container_path, d.host_path, d.permissions) for d in node.admit("a").answer.devices
    }
    names = "nvidia1", "nvidiactl", "nvidia-uvm"
    assert passed == {(f"/dev/{n}", f"/run/nvidia/driver/dev/{n}", "rw") for n in names}


def test_each_gpu_can_have_its_own_number_of_replicas(node):
    entries = "{name: gpu, devices: [0], replicas: 3}, {name: gpu, devices: [1, 7], replicas: 6}"
    node = node(f"sharing: {{mps: {{resources: [{entries}]}}}}", gpus="2x16GiB")
    node.has_free(9)
    assert "devices: 7: this node has no such GPU" in node.log()
    for uuid, replicas in zip(node.box.uuids(), (3, 6)):
        job = node.start(node.kubelet.admit(uuid, GPU, ids=[f"{uuid}::0"]))
        assert job.meminfo()[1] == UNDER_MPS // replicas // MiB * MiB


def test_a_container_starts_although_kubelet_limits_the_rate_of_listings(node):
    node = node(sharing("timeSlicing", 2))
    container = node.admit("a")
    node.kubelet.listings_to_refuse = 5
    node.kubelet.prepare(container)
    assert list(slices(node.box)) == ["team/a/main"]


def test_a_drained_gpu_is_off_offer_and_its_pods_carry_on(node):
    node = node(sharing("mps", 2), gpus="2x16GiB")
    container = node.run("a")
    node.box.run("gpuslice", "drain", "0", "--reason", "fan", check=True)
    second = node.box.uuids()[1]
    wait_until(lambda: node.kubelet.healthy(GPU) == {f"{second}::0", f"{second}::1"})
    assert "GPU 0: it is drained: fan" in node.log()
    assert node.start(container).try_alloc(GiB) == 0
    node.box.run("gpuslice", "undrain", "0", check=True)
    node.has_free(3)


def test_unequal_sizes_are_kept_on_one_gpu_and_never_split(node):
    node = node("gpuslice: {kubernetes: {byMemory: [1, 2, 7]}}", gpus="3x80GiB")
    node.has_free(2 * 79, MEMORY)
    assert "byMemory: 7: this node has no such GPU" in node.log()
    assert node.run("whole").ids == node.box.uuids()[:1]
    for size in 60, 50, 10:
        assert size_of(node.run(f"p{size}", MEMORY, size)) == size * GiB
    found = {name: entry["gpus"][0] for name, entry in slices(node.box).items()}
    assert found["team/p10/main"]["index"] == found["team/p60/main"]["index"]
    assert found["team/p60/main"]["compute_limit"] == 75.94
    with pytest.raises(Refused, match="the node has 35 GiB free, but no single GPU has"):
        node.admit("scraps", MEMORY, 35)


def test_one_gib_of_a_large_gpu_gets_the_least_that_mps_can_give(node):
    node = node("gpuslice: {kubernetes: {byMemory: all}}", gpus="1x141GiB")
    assert size_of(node.run("small", MEMORY, 1)) == GiB
    assert slices(node.box)["team/small/main"]["gpus"][0]["compute_limit"] == 1
    node.has_free(138, MEMORY)  # Of 140: 139 would need over 99% of the SMs.
    node.run("rest", MEMORY, 138)


def test_nothing_is_offered_until_mps_answers(node):
    node = node(sharing("mps", 4), mps_start_fails=1)
    wait_until(lambda: "nothing is on offer" in node.log() and "not working" in node.log())
    assert node.kubelet.history == []
    node.box.set(mps_start_fails=0)
    node.has_free(4)


def test_a_change_that_is_held_back_offers_neither_configuration(node):
    node = node(sharing("mps", 2))
    early = node.admit("early")
    node.box.set(mps_daemon_hangs=1)
    node.agent.reconfigure(sharing("mps", 4))
    node.has_free(0)
    with pytest.raises(Refused, match="not in force yet"):
        node.kubelet.prepare(early)
    assert len(node.kubelet.devices[GPU]) == 2 and not slices(node.box)

    node.box.set(mps_daemon_hangs=0)
    node.has_free(2)
    assert node.kubelet.history == [(GPU, 2), (GPU, 0), (GPU, 3)]
    assert node.start(early).meminfo()[1] == UNDER_MPS // 2
    assert size_of(node.run("late")) == UNDER_MPS // 4


def test_a_pod_that_takes_the_place_of_a_smaller_one_waits_for_room(node):
    node = node(sharing("mps", 4))
    old = [node.run(f"old{n}") for n in range(4)]
    node.agent.reconfigure(sharing("mps", 2))
    wait_until(lambda: node.log().count("is in force") == 2, "the plugin to see the change")
    node.delete(old[3])
    new = node.kubelet.admit("new", GPU, ids=old[3].ids)
    with pytest.raises(Refused, match=r"no room for 1/2 of a GPU.*will start when"):
        node.kubelet.prepare(new)
    node.delete(old[2])
    assert node.start(new).meminfo()[1] == UNDER_MPS // 2
    assert gpu(node.box)["memory_granted"] == UNDER_MPS


UNCAPPED, CAPPED = sharing("timeSlicing", 4), sharing("mps", 4) + "gpuslice: {mode: isolated}"


@pytest.mark.parametrize("configs", [(UNCAPPED, CAPPED), (CAPPED, UNCAPPED)], ids=["cap", "uncap"])
def test_capped_and_uncapped_pods_never_share_a_gpu(node, configs):
    node = node(configs[0], gpus="2x16GiB")
    stays = node.run("stays")
    node.agent.reconfigure(configs[1])
    node.has_free(4)
    first, second = node.box.uuids()
    assert node.kubelet.free(GPU) == {f"{second}::{n}" for n in range(4)}

    overtaking = node.kubelet.admit("overtaking", GPU, ids=[f"{first}::3"])
    with pytest.raises(Refused, match="with and without a memory cap"):
        node.kubelet.prepare(overtaking)
    node.delete(stays)
    node.has_free(7)
    node.start(overtaking)


def test_a_container_that_another_plugin_admitted_is_not_passed_off_as_capped(node):
    node = node(sharing("mps", 4))
    node.has_free(4)
    foreign = Container("foreign", GPU, [f"{node.box.uuids()[0]}::0"], {}, {})
    node.kubelet.containers.append(foreign)
    with pytest.raises(Refused, match=r"would have no limits.*create the pod again"):
        node.kubelet.prepare(foreign)
    assert not slices(node.box)

    node.agent.reconfigure(sharing("timeSlicing", 5))
    node.has_free(4)
    node.kubelet.prepare(foreign)
    assert list(slices(node.box)) == ["team/foreign/main"]


def test_a_container_that_asks_for_both_resources_is_told_to_choose(node):
    node = node("gpuslice: {kubernetes: {byMemory: [1]}}", gpus="2x16GiB")
    for half in node.admit("both"), node.admit("both", MEMORY, 4):
        with pytest.raises(Refused, match=r"asks for both .* and .*ask for one"):
            node.kubelet.prepare(half)
    assert not slices(node.box)


def test_a_renamed_resource_stays_for_its_pods_and_withholds_their_room(node):
    node = node(sharing("mps", 4))
    old = node.run("old")
    node.agent.reconfigure(sharing("mps", 4, "renameByDefault: true"))
    node.has_free(3, SHARED)
    wait_until(lambda: node.kubelet.devices[GPU] == {old.ids[0]: "Unhealthy"})
    assert node.start(old).meminfo()[1] == UNDER_MPS // 4


def test_a_pod_that_was_admitted_under_mps_does_not_start_without_it(node):
    node = node(sharing("mps", 2))
    stale = node.admit("stale")
    node.agent.reconfigure(CAPPED)
    node.has_free(2)
    with pytest.raises(Refused, match="admitted under MPS"):
        node.kubelet.prepare(stale)


def test_a_slice_from_the_command_line_is_withheld_too(node):
    node = node(sharing("mps", 4))
    node.has_free(4)
    job = hold(node.box, "--share 1/3")
    node.has_free(2)
    job.exit()
    node.has_free(4)


def test_without_the_agent_nothing_is_offered_but_containers_restart(node):
    node = node(sharing("mps", 4))
    container = node.run("a")
    node.agent.end(signal.SIGKILL)
    node.has_free(0)
    assert container.job.exit() == 0
    assert node.start(container).meminfo()[1] == UNDER_MPS // 4
    node.agent.start()
    node.has_free(3)
    assert list(slices(node.box)) == ["team/a/main"]


def test_a_new_plugin_keeps_what_is_held_and_frees_what_went_meanwhile(node):
    node = node(sharing("mps", 4))
    stays, goes, pulling = node.run("stays"), node.run("goes"), node.admit("pulling")
    node.kill_plugin()
    node.delete(goes)
    node.agent.reconfigure(sharing("mps", 2))
    node.start_plugin()
    node.has_free(1)
    wait_until(lambda: list(slices(node.box)) == ["team/stays/main"], "one slice to be freed")
    assert node.start(pulling).meminfo()[1] == size_of(stays)


def test_the_plugin_registers_again_however_kubelet_lost_touch(node):
    node = node(sharing("timeSlicing", 2))
    node.has_free(2)
    node.kubelet.stop()
    node.kubelet.start()
    node.has_free(2)
    node.kubelet.hang_up()
    node.has_free(2)


def test_a_running_container_that_kubelet_does_not_list_keeps_its_slice(node):
    node = node(sharing("timeSlicing", 2))
    unlisted, gone = node.admit("unlisted"), node.run("gone")
    mount = node.mount(unlisted)
    node.kubelet.containers.remove(unlisted)
    node.delete(gone)
    wait_until(lambda: "team/gone/main" not in slices(node.box), "the other slice to be freed")
    assert slices(node.box)["team/unlisted/main"]["state"] == "running"
    mount.stdin.close()
    wait_until(lambda: not slices(node.box), "the slice to be freed")


def test_a_running_container_keeps_its_slice_when_its_booking_is_lost(node):
    node = node(sharing("mps", 4))
    mount = node.mount(node.admit("stays"))
    gone = node.run("gone")
    node.kill_plugin()
    node.delete(gone)
    node.files = node.directory / "elsewhere"
    node.start_plugin()
    wait_until(lambda: "team/gone/main" not in slices(node.box), "the other slice to be freed")
    assert slices(node.box)["team/stays/main"]["state"] == "running"
    mount.stdin.close()
    wait_until(lambda: not slices(node.box), "the slice to be freed")


@pytest.mark.parametrize("fault", [{"xid.1": 79}, {"mps_fault.1": 1}], ids=["xid", "mps"])
def test_a_fault_takes_all_of_one_gpus_ids_off_offer_until_it_recovers(node, fault):
    node = node(sharing("mps", 3), gpus="2x16GiB")
    node.run("a"), node.run("b")
    node.box.set(mps_start_fails=1)
    node.box.set(**fault)
    first = node.box.uuids()[0]
    wait_until(lambda: node.kubelet.healthy(GPU) == {f"{first}::{n}" for n in range(3)})
    node.box.set(mps_start_fails=0)
    node.has_free(4)


def test_the_plugin_refuses_a_directory_that_pods_could_not_load_the_library_from(machine):
    require_root()
    script = "mount -t tmpfs -o noexec tmpfs /mnt && gpuslice-kubernetes plugin --directory /mnt"
    result = machine().run("unshare", "--mount", "sh", "-c", f"{script} --kubelet-directory /mnt")
    assert result.returncode == 1 and "/mnt is mounted noexec" in result.stderr


def test_a_second_plugin_leaves_the_first_in_place(node):
    node = node(sharing("timeSlicing", 2))
    node.has_free(2)
    node.start_plugin()
    assert node.plugin.wait(30) == 1 and "another plugin is using" in node.log()
    assert size_of(node.run("a")) == USABLE


def test_the_manuals_configuration_offers_what_it_says(node):
    manual = (ROOT / "docs/guides/kubernetes.md").read_text()
    (config,) = re.findall(r"```yaml\n(version: v1.*?)```", manual, re.DOTALL)
    node = node(config, gpus="2x80GiB")
    node.has_free(4)
    node.has_free(79, MEMORY)


def test_a_booking_that_cannot_be_read_stops_the_plugin_and_frees_nothing(node):
    node = node(sharing("timeSlicing", 2))
    node.run("a")
    node.kill_plugin()
    (booking,) = node.files.glob("bookings/*.booking")
    booking.write_text(booking.read_text().replace("booking-1", "booking-2"))
    node.start_plugin()
    assert node.plugin.wait(30) == 1 and f"cannot read the booking {booking}" in node.log()
    assert list(slices(node.box)) == ["team/a/main"]


@pytest.mark.parametrize("remains", [b"", bytes(512)], ids=["empty", "zeros"])
def test_a_booking_that_a_power_cut_left_unwritten_does_not_stop_the_plugin(node, remains):
    node = node(sharing("timeSlicing", 2))
    node.admit("a")
    node.kill_plugin()
    node.kubelet.containers.clear()
    (booking,) = node.files.glob("bookings/*.booking")
    booking.write_bytes(remains)
    node.start_plugin()
    node.has_free(2)


def test_uninstalling_under_a_running_pod_restores_the_compute_mode_and_keeps_its_slice(node):
    node = node(sharing("mps", 2) + "gpuslice: {mps: {exclusive: true}}", keeper=True)
    container = node.admit("a")
    node.mount(container)
    daemon = daemon_pid(node.box)
    assert b"HOME_OF_DAEMONS=keeper\0" in Path(f"/proc/{daemon}/environ").read_bytes()
    assert node.box.inspect()["gpus"][0]["compute_mode"] == "exclusive_process"

    programs = node.keeper, node.plugin, node.agent.process
    for program in programs:
        program.terminate()
    assert [program.wait(60) for program in programs] == [0, 0, 0] and is_alive(daemon)
    assert node.box.inspect()["gpus"][0]["compute_mode"] == "default"
    assert Path(container.mounts[SLICE], "ledger").exists()
