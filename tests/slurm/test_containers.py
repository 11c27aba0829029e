"""The SPANK plugin in place of the three hooks, and containers in Slurm's jobs."""

import re
import shutil
import subprocess

import pytest
from containers.workstation import DEPS, make_root
from slurm.cluster import ALICE, RELEASE
from support import ROOT, GiB, require, wait_until

OUT_OF_MEMORY = 2
PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
TOO_MUCH = ("/bin/gpuslice-load", "--memory=8G", "--kernels=1")
PLUGIN = ROOT / "src/slurm/spank_gpuslice.c"
PYXIS = ROOT / "tests/slurm/pyxis_stand_in.c"


def image_on(node):
    require((DEPS / "kubernetes-runtime/bin/busybox").exists(), "run tools/install-deps test")
    make_root(node.dir / "image")
    subprocess.run(["chown", "-R", f"{ALICE}:{ALICE}", node.dir / "image"], check=True)
    return node.dir / "image"


def assert_has_a_quarter(result):
    assert "free of 3.9" in result.stdout and "OUT_OF_MEMORY" in result.stderr, result
    assert "ld.so" not in result.stderr


def test_the_plugin_does_all_that_the_three_hooks_do(cluster):
    node = cluster(plugins=[PLUGIN])
    job = node.job("--gres=mps:25").init()
    assert node.mps_server(job) and job.uuids() == [node.gpu(0)["uuid"]]
    assert [job.try_alloc(3 * GiB), job.try_alloc(GiB)] == [0, OUT_OF_MEMORY]
    assert job.exit() == 0
    tasks = node.srun("--gres=mps:40", "--ntasks=4", "--gpu-bind=single:4", "printenv", PERCENTAGE)
    assert tasks.stdout.split() == ["10"] * 4
    pair = node.srun("--gres=mps:40", "--ntasks=2", "gpuslice-load", "--duration=500ms")
    assert "declared" not in pair.stderr
    script = node.sbatch(f"printenv {PERCENTAGE}; srun printenv GPUSLICE_SLICE", "--gres=mps:30")
    assert "LD_PRELOAD" not in node.environment()
    node.wait_for_end()
    assert node.output(script).startswith("30\n/run/gpuslice/slices/")
    assert (node.slices(), node.node_state()) == ({}, "idle")


def test_under_the_plugin_a_job_with_no_room_fails_with_the_cause_and_the_node_stays(cluster):
    node = cluster(plugins=[PLUGIN], gpus=1, gres="Name=gpu Type=sim File={dir}/nvidia0\n")
    node.be_impatient()
    node.popen("gpuslice", "run", "--memory=14G", "--gpu=11", "--mode=isolated", "sleep", "1000")
    wait_until(node.slices, "the squatter")
    result = node.srun("--gres=mps:50", "echo", "started", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot have its GPU" in result.stderr
    script = node.sbatch("echo started", "--gres=mps:50")
    node.wait_for_end()
    assert "cannot have its GPU" in node.output(script) and "started" not in node.output(script)
    assert node.node_state() == "idle"


@pytest.mark.parametrize("gres", ["mps:25", "shard:1"])
def test_pyxis_jobs_run_and_are_capped(cluster, gres):
    node = cluster(gres.partition(":")[0], plugins=[PLUGIN, PYXIS])
    shutil.copy(ROOT / "tests/containers/enroot-stand-in", node.dir / "enroot")
    node.own_etc()
    node.path("/etc/enroot/hooks.d").mkdir(parents=True, exist_ok=True)
    node.run("gpuslice", "setup", "containers")
    env = {"CONTAINER": image_on(node)}
    assert node.srun("/bin/sh", "-c", "echo /us*/*", env=env).stdout == "/usr/lib\n"
    assert_has_a_quarter(node.srun(f"--gres={gres}", *TOO_MUCH, env=env, check=False))


def test_apptainer_is_capped_and_a_job_that_is_submitted_from_a_slice_drops_its_mounts(cluster):
    require((DEPS / "container-tools/bin/apptainer").exists(), "needs micromamba")
    node = cluster("shard")
    node.run("mount", "--bind", DEPS / "container-tools", node.dir / "out")
    driver = node.env["GPUSLICE_SIM_DIR"]
    apptainer = (node.dir / "out/bin/apptainer", "exec", "--cleanenv", "--no-home")
    line = (*apptainer, f"--env=LD_LIBRARY_PATH={driver}", image_on(node), *TOO_MUCH)
    env = {"APPTAINER_BINDPATH": driver, "HOME": "/tmp"}
    assert_has_a_quarter(node.srun("--gres=shard:1", *line, env=env, check=False))

    inside = node.environment("--gres=shard:1", env=env)
    inherited = {name: inside[name] for name in ("APPTAINER_BINDPATH", "GPUSLICE_SLICE")}
    assert node.environment(env=inherited)["APPTAINER_BINDPATH"] == driver
    again = node.environment("--gres=shard:1", env=inherited)["APPTAINER_BINDPATH"]
    assert again.startswith(driver) and inside["GPUSLICE_SLICE"] not in again


def test_with_autodetect_nvidia_the_slice_is_on_the_gpu_of_slurms_device_file(cluster):
    if RELEASE == "22.05":
        pytest.skip("Slurm has AutoDetect=nvidia from 24.11: run make test-slurm-24.11")
    node = cluster(
        gres="AutoDetect=nvidia\nName=mps Count=1200 Flags=all_sharing\n", detectable=True
    )
    listed = node.run("slurmd", "-G", "-N", "n1").stderr
    jobs = [node.job("--gres=mps:100") for _ in range(2)]
    for job in jobs:
        slurms_id = int(job.eval("os.environ['SLURM_STEP_GPUS']"))
        assert re.search(rf"Name=gpu .*Index={slurms_id} .*File=/dev/nvidia{slurms_id} ", listed)
        (gpu,) = (one for one in node.status()["gpus"] if one["uuid"] in job.uuids())
        assert gpu["minor"] == slurms_id
