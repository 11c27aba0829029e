"""Whatever becomes of a process, the machine's books stay right and the others carry on."""

import os
import random
import signal
import subprocess

from support import GiB, MiB, require, wait_until

CHURN = """
while True:
    call("cuMemFree_v2", call("cuMemAlloc_v2", {{"layout": "Q"}}, 64 << 20)[1])
    call("cuLaunchKernel", {kernel}, 1, 1, 1, 1, 1, 1, 0, 0, [1000], None)
"""


def test_the_dead_leave_nvmls_list_at_once_and_their_memory_later(machine):
    m = machine(context_memory=GiB, exit_delay="1000s")
    watcher, first, second = m.job(), m.job().init(), m.job().init()
    first.process.kill()
    first.process.wait()
    assert watcher.nvml_processes() == {second.pid: GiB}
    assert m.held() == 2 * GiB
    m.set(exit_delay="10ms")
    second.exit()
    wait_until(lambda: m.held() == GiB, "the memory to come back")


def test_a_forked_child_has_no_cuda_and_keeps_nothing_alive(machine):
    m = machine()
    job = m.job().init()
    results = job.eval("""
reader, writer = os.pipe()
if os.fork() == 0:
    os.write(writer, bytes([call("cuInit", 0)[0], call("cuCtxSynchronize")[0]]))
    import signal; signal.pause()
list(os.read(reader, 2))
""")
    assert results == [3, 3]
    assert job.try_alloc(MiB) == 0
    job.exit()
    wait_until(lambda: m.held() == 0, "the memory to come back")


def test_exec_releases_everything(machine):
    m = machine()
    job = m.job().init()
    job.send("os.execv('/bin/sleep', ['sleep', '100'])")
    wait_until(lambda: m.held() == 0, "the memory to come back")
    assert job.process.poll() is None


def test_stopping_and_killing_at_random_blocks_nobody_and_leaks_nothing(machine):
    m = machine(context_memory=0, exit_delay="0")
    rng = random.Random(1)
    survivor = m.job().init()
    kernel = survivor.kernel()
    for _ in range(4):
        victim = m.job().init()
        victim.send(CHURN.format(kernel=victim.kernel()))
        for _ in range(25):
            victim.process.send_signal(signal.SIGCONT)
            victim.answered(rng.random() / 500)
            victim.process.send_signal(signal.SIGSTOP)
            survivor.free(survivor.alloc(GiB))
            assert survivor.launch(kernel, 1000) == survivor.status("cuCtxSynchronize") == 0
        victim.process.kill()
        victim.process.wait()
    assert m.held() == 0


def test_more_than_a_thousand_processes_fit(machine):
    m = machine(context_memory=2 * MiB)
    parent = m.job()
    started = parent.eval("""
import signal
library("cu")
reader, writer = os.pipe()
def start():
    if os.fork() == 0:
        result = call("cuInit", 0)[0] or call("cuCtxCreate_v2", {"layout": "Q"}, 0, 0)[0]
        os.write(writer, bytes([result == 0]))
        signal.pause()
    return os.read(reader, 1)[0]
sum(start() for _ in range(1030))
""")
    assert (started, m.held()) == (1030, 1030 * 2 * MiB)


def test_an_old_kernel_module_lists_host_pids_to_a_container(machine):
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid() != 0:
        container.append("--map-root-user")
    require(subprocess.run([*container, "true"]).returncode == 0, "cannot make a PID namespace")
    job = machine(nvml_pids="host").job(*container).init()
    (listed,) = job.nvml_processes()
    with open(f"/proc/{listed}/status") as status:
        assert f"PPid:\t{job.process.pid}\n" in status.read()
    assert job.pid == 1
