"""The tarball runs from anywhere, on a machine that has only glibc 2.28."""

import importlib
import re
import shutil
import subprocess

import pytest
from package.sandbox import Sandbox
from support import BUILD, NOBODY, ROOT, GiB, require, wait_until


@pytest.fixture
def old_node(sysroot, prefix, tmp_path):
    """Its only files are glibc 2.28, a static busybox and the tarball's."""
    busybox = require(shutil.which("busybox"), "needs deps/test-package.apt")
    (tmp_path / "bin").mkdir()
    shutil.copy(busybox, tmp_path / "bin")
    for name in ("sh", "cat", "env", "rm", "umount"):
        (tmp_path / "bin" / name).symlink_to("busybox")
    shutil.copytree(sysroot / "lib64", tmp_path / "lib64", symlinks=True)
    tmp_path.chmod(0o755)
    with Sandbox(tmp_path) as box:
        shutil.copytree(prefix, box.path("/opt/gpuslice"), symlinks=True)
        box.env.update(PATH="/opt/gpuslice/bin:/bin", LD_BIND_NOW="1")
        assert "version 2.28" in box.run("/lib64/libc.so.6")
        yield box


@pytest.fixture
def relink(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "packaging")
    return importlib.import_module("relink")


def names_in(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_it_holds_whatever_is_installed_but_the_kubernetes_plugin(prefix, tmp_path):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path], check=True)
    assert names_in(tmp_path) - names_in(prefix) <= {"bin/gpuslice-kubernetes"}
    assert not (prefix / "bin/gpuslice-kubernetes").exists()


def test_it_runs_a_job_through_a_link_from_a_path_with_a_space(prefix, tmp_path):
    shutil.copytree(prefix, tmp_path / "my tools", symlinks=True)
    (tmp_path / "sim").symlink_to("my tools/bin/gpuslice-sim")
    show = "cat /proc/self/maps; gpuslice-load --memory=3G"
    command = [tmp_path / "sim", "--", "gpuslice", "run", "--memory=2G", "sh", "-c", show]
    result = subprocess.run(command, env={"PATH": "/usr/bin:/bin"}, capture_output=True, text=True)
    assert f"{tmp_path}/my tools/lib/libgpuslice-quota.so" in result.stdout
    assert "OUT_OF_MEMORY" in result.stderr


def test_the_manuals_commands_make_a_system_agent_of_it(dist):
    manual = (ROOT / "docs/guides/install.md").read_text()
    section = manual.split("## The tarball")[1].split("\n## ")[0]
    unpack, set_up = re.findall(r"(?s)```sh\n(.*?)```", section)
    (tarball,) = dist.glob("*-linux-*.tar.gz")
    with Sandbox(systemd=True) as box:
        box.add(tarball)
        unpack = re.sub(r"gpuslice-[\d.]+-linux-x86_64", tarball.name[: -len(".tar.gz")], unpack)
        box.env["PATH"] = box.run("sh", "-ec", f"cd /tmp; {unpack} echo $PATH")
        box.simulate_gpu()
        box.run("sh", "-ec", set_up)
        job = box.job("gpuslice", "run", "--memory=2G", "--name=train", "--", uid=NOBODY).init()
        box.run("systemctl", "restart", "gpusliced")
        assert box.slices()["train"]["pids"] == [job.pid]
        assert job.meminfo()[1] == 2 * GiB


def test_every_program_and_library_loads_on_glibc_2_28(old_node, prefix, relink):
    files = [file.relative_to(prefix) for file in relink.elf_files(prefix)]
    assert len(files) >= 10
    for file in files:
        bind = ["env", "LD_TRACE_LOADED_OBJECTS=1", "LD_WARN=1", "/lib64/ld-2.28.so"]
        result = old_node.attempt(*bind, f"/opt/gpuslice/{file}")
        assert "libc.so.6 => /lib64/" in result.stdout, file
        assert "not found" not in result.stdout and result.stderr == "", file


@pytest.mark.parametrize("mode", ["overlap", "isolated"])
def test_a_job_is_held_to_its_slice_on_glibc_2_28(old_node, mode):
    old_node.simulate_gpu()
    job = ["gpuslice", "run", f"--mode={mode}", "--memory=2G", "--compute=50", "gpuslice-load"]
    assert "free of 2 GiB" in old_node.run(*job, "--memory=1G", "--kernels=5", uid=NOBODY)
    refused = old_node.attempt(*job, "--memory=3G", uid=NOBODY)
    assert (refused.returncode, "OUT_OF_MEMORY" in refused.stderr) == (1, True)
    # This error is thrown in the agent, and again in the client.
    unknown = old_node.attempt("gpuslice", "stop", "absent", uid=NOBODY)
    assert (unknown.returncode, "absent" in unknown.stderr) == (1, True)


def test_the_slurm_hooks_give_a_job_its_slice_on_glibc_2_28(old_node):
    old_node.simulate_gpu()
    ready = old_node.popen("gpuslice", "ready", "--wait=30s")
    old_node.popen("gpusliced")
    assert ready.wait() == 0
    old_node.path("/tmp/slurm.conf").write_text(
        "GresTypes=gpu,mps\nNodeName=n Gres=gpu:1,mps:100\n"
    )
    old_node.path("/tmp/gres.conf").write_text("Name=gpu File=/dev/nvidia0\nName=mps Count=100\n")
    slurm = "SLURM_CONF=/tmp/slurm.conf SLURMD_NODENAME=n SLURM_JOB_ID=7 SLURM_JOB_GPUS=0"
    slurm += f" SLURM_JOB_UID={NOBODY} SLURM_JOB_GID={NOBODY} SLURM_GPUS_ON_NODE=1"
    slurm += " CUDA_VISIBLE_DEVICES=0 CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25"

    def hook(context):
        return f"{slurm} SLURM_SCRIPT_CONTEXT={context} gpuslice-slurm"

    old_node.run("sh", "-c", hook("prolog_slurmd"))
    task = f'eval "$({hook("prolog_task")})"; gpuslice-load --memory=5G'
    assert "OUT_OF_MEMORY" in old_node.attempt("sh", "-c", task, uid=NOBODY).stderr
    assert len(old_node.slices()) == 1
    old_node.run("sh", "-c", hook("epilog_slurmd"))
    wait_until(lambda: not old_node.slices(), "the slice to be freed")


def test_a_c_program_uses_the_library_on_glibc_2_28(old_node, prefix, sysroot):
    source = """
        #include <gpuslice.h>
        #include <stdio.h>
        int main(void) {
          const int result = gpuslice_stop("absent");
          printf("%d %s", result == GPUSLICE_NOT_FOUND, gpuslice_last_error());
        }"""
    old = [f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64", f"-L{sysroot}/usr/lib64"]
    ours = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lgpuslice", "-Wl,-rpath,/opt/gpuslice/lib"]
    command = ["cc", *old, "-xc", "-", *ours, "-o", old_node.path("/opt/stop")]
    subprocess.run(command, input=source, text=True, check=True)
    old_node.simulate_gpu()
    assert re.match("1 .*absent", old_node.run("/opt/stop", uid=NOBODY))


def test_a_timed_wait_lasts_its_time_on_glibc_2_28(old_node, relink, sysroot, tmp_path):
    source = """
        #include <condition_variable>
        #include <cstdio>
        int main() {
          using namespace std::chrono;
          std::mutex mutex;
          std::unique_lock lock(mutex);
          int wakes = 0;
          const auto start = steady_clock::now();
          std::condition_variable().wait_for(lock, 50ms, [&] { return ++wakes < 0; });
          std::printf("%d %d", steady_clock::now() - start >= 50ms, wakes < 10);
        }"""
    program = relinked(relink, sysroot, tmp_path / "wait", source)
    shutil.copy(program, old_node.path("/opt/wait"))
    assert old_node.run("/opt/wait") == "1 1"
    assert subprocess.check_output([program], text=True) == "1 1"


@pytest.mark.parametrize(
    ("source", "flags", "complaint"),
    [
        ('extern "C" void closefrom(int); int main() { closefrom(9); }', "", "closefrom"),
        (
            'extern "C" [[gnu::weak]] void closefrom(int); int main() { return !closefrom; }',
            "",
            "needs more than glibc 2.28: closefrom",
        ),
        ("int main() {}", "-Wl,--no-as-needed -lyaml", "needs more than glibc 2.28: libyaml"),
    ],
)
def test_what_glibc_2_28_lacks_stops_the_packaging(
    relink, sysroot, tmp_path, source, flags, complaint
):
    with pytest.raises(relink.Failure, match=complaint):
        relinked(relink, sysroot, tmp_path / "new", source, flags)


def relinked(relink, sysroot, build, source, flags=""):
    (build / "prefix").mkdir(parents=True)
    (build / "main.cc").write_text(source)
    (build / "build.ninja").write_text(
        "rule compile\n  command = c++ -std=c++17 -c $in -o $out\n"
        f"rule link\n  command = c++ -static-libstdc++ -static-libgcc $in -o $out {flags}\n"
        "build main.o: compile main.cc\nbuild main: link main.o\n"
    )
    subprocess.run(["ninja", "-C", build], check=True)
    shutil.copy(build / "main", build / "prefix")
    relink.relink(build / "prefix", build, sysroot, build)
    return build / "prefix/main"
