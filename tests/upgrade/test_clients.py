"""The release's command, Python package and C header, beside today's agent and library."""

import json
import re
import signal
import subprocess
from pathlib import Path

from pace.paced import least_seconds, prepare, spin_for
from support import BIN, LIB, GiB, wait_until
from support.agent import hold, is_alive, ls, slices
from upgrade.installation import OLD_GPUSLICE, RELEASE

OUT_OF_MEMORY = 2
CONFIG = "gpuslice: {stopGrace: 3s, limits: {everyUser: {slices: 9}}, mps: {idleTimeout: 1m}}\n"


def shape(value, path=""):
    """The path of every value in a JSON document, with its type."""
    if isinstance(value, dict):
        return set().union(*(shape(each, f"{path}.{key}") for key, each in value.items()))
    if isinstance(value, list):
        return set().union(*(shape(each, f"{path}[]") for each in value))
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_the_old_command_works_with_the_new_agent(node):
    node.upgrade()
    box = node.box
    options = ("--name=job", "--mode=isolated", "--memory=2G", "--compute=20%")
    job = prepare(box.job(OLD_GPUSLICE, "run", *options, "--"))
    assert job.try_alloc(2 * GiB) == OUT_OF_MEMORY
    assert spin_for(job, 100) > least_seconds(100, 20)
    box.run(OLD_GPUSLICE, "set", "job", "--memory=3G", check=True)
    assert job.try_alloc(2 * GiB) == 0
    assert re.search(r"^job .* 3 GiB", box.run(OLD_GPUSLICE, "ls", check=True).stdout, re.M)
    refused = box.run(OLD_GPUSLICE, "run", "--memory=15G", "true")
    assert refused.returncode == 125 and "no room" in refused.stderr
    box.run(OLD_GPUSLICE, "stop", "job", check=True)
    assert job.process.wait(30) == -signal.SIGTERM
    assert box.job(OLD_GPUSLICE, "run", "--mode=overlap", "--memory=1G", "--").init().exit() == 0


def test_a_configuration_keeps_its_fingerprint(installed):
    """`ready` passes only if it and the agent take the file to mean the same."""
    installed.start_agent(CONFIG).upgrade()
    installed.box.run(OLD_GPUSLICE, "ready", "--config", installed.agent.config, check=True)


def test_the_new_command_works_with_an_agent_that_has_not_been_restarted(node):
    node.replace_files()
    box = node.box
    job = hold(box, "--name job --mode isolated --memory 2G --compute 20")
    assert prepare(job).try_alloc(2 * GiB) == OUT_OF_MEMORY
    assert spin_for(job, 100) > least_seconds(100, 20)
    box.run("gpuslice", "set", "job", "--memory=3G", check=True)
    assert slices(box)["job"]["gpus"][0]["memory_limit"] == job.meminfo()[1] == 3 * GiB
    box.run("gpuslice", "stop", "job", check=True)
    assert job.process.wait(30) == -signal.SIGTERM
    assert node.agent_runs(RELEASE / "bin/gpusliced")


def test_listings_keep_every_key_and_metric(node):
    def metrics():
        text = node.box.run("gpuslice", "metrics", check=True).stdout
        return set(re.findall(r"^# TYPE .*", text, re.M))

    hold(node.box, "--mode overlap --share 1/4").init().alloc(GiB)
    keys, series = shape(ls(node.box)), metrics()
    assert (".slices[].gpus[].memory_limit", "number") in keys and len(series) > 5
    node.upgrade()
    # Rates need two readings, which an agent that has just started does not have yet.
    wait_until(lambda: keys <= shape(ls(node.box)), f"all of {keys}")
    assert series <= metrics()


def test_every_released_command_and_option_is_still_there(installed):
    def vocabulary(program, *command):
        text = installed.box.run(program, *command, "--help", check=True).stdout
        options = re.findall(r"^  (-\S+)", text, re.M)
        found = {(*command, name) for line in options for name in re.findall(r"--?[\w-]+", line)}
        for name in re.findall(r"^  ([a-z]\S*)", text.partition("\nCommands:\n")[2], re.M):
            found |= vocabulary(program, *command, name)
        return found

    assert ("mps", "start", "--help") in vocabulary(OLD_GPUSLICE)
    for name in ("gpuslice", "gpusliced"):
        assert vocabulary(RELEASE / "bin" / name) - vocabulary(BIN / name) == set()


def test_the_old_python_package_works_with_the_new_agent(node):
    node.upgrade()
    python = node.old_python()
    python.eval("job = gpuslice.Popen(['sleep', '600'], memory='6G', compute=25, name='job')")
    listed = (
        "[(s.name, s.gpus[0].memory_limit, s.gpus[0].compute_limit) for s in gpuslice.slices()]"
    )
    assert python.eval(listed) == [("job", 6 * GiB, 25)]
    assert python.eval("[gpu.memory_granted for gpu in gpuslice.gpus()]") == [6 * GiB]
    python.eval("try: gpuslice.run(['true'], memory='12G')\nexcept Exception as e: refusal = e")
    assert python.eval("type(refusal).__name__") == "NoCapacityError"
    python.eval("with gpuslice.Pool(memory='4G') as pool: sizes = list(pool.map(abs, [-1, -2]))")
    assert python.eval("sizes") == [1, 2]
    assert python.eval("gpuslice.stop('job'); job.wait(30)") == -signal.SIGTERM


def test_a_c_program_built_on_the_old_header_runs_on_the_new_library(node, tmp_path):
    program, libraries = tmp_path / "client", node.prefix / "lib"
    source = Path(__file__).with_name("client.c")
    linking = (f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lgpuslice")
    subprocess.run(["cc", f"-I{RELEASE}/include", source, "-o", program, *linking], check=True)
    job = hold(node.box, "--name job --mode isolated --memory 2G")
    node.upgrade()

    status, *variables = node.box.run(program, check=True).stdout.splitlines()
    assert [entry["name"] for entry in json.loads(status)["slices"]] == ["job"]
    assert job.process.wait(30) == -signal.SIGTERM
    assert "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50" in variables


def test_the_new_library_exports_all_that_the_old_one_did(installed):
    def exports(library):
        command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", library]
        return set(subprocess.check_output(command, text=True).split())

    old = exports(RELEASE / "lib/libgpuslice.so.1")
    assert "gpuslice_stop@@GPUSLICE_1" in old and old <= exports(LIB / "libgpuslice.so.1")


def test_old_and_new_ranks_share_one_daemon_and_the_last_out_stops_it(installed):
    old = installed.old_python()
    pipe = old.eval("block = gpuslice.mps(name='job', thread_percentage=50); block.__enter__()")
    daemon = int(Path(pipe, "nvidia-cuda-mps-control.pid").read_text())

    new = installed.box.job()
    new.eval(f"lib, rank = ctypes.CDLL({str(LIB / 'libgpuslice.so.1')!r}), ctypes.c_void_p()")
    new.eval("name = ctypes.create_string_buffer(b'job')")
    options = "struct.pack('N4Pd', 48, ctypes.addressof(name), 0, 0, 0, 50)"
    assert new.eval(f"lib.gpuslice_mps_enter({options}, ctypes.byref(rank))") == 0
    old.eval("block.__exit__(None, None, None)")
    assert is_alive(daemon)
    assert new.eval("lib.gpuslice_mps_leave(rank)") == 0
    wait_until(lambda: not is_alive(daemon), "the old rank's daemon to stop")
