"""What a job gets."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from slurm.cluster import ALICE, BOB
from support import GiB, MiB, Out
from support.host import PYTHON

OUT_OF_MEMORY = 2
SM_COUNT = 16
PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
OURS = {"LD_PRELOAD", "GPUSLICE_SLICE", "CUDA_MPS_PIPE_DIRECTORY", "CUDA_DEVICE_ORDER"}
OURS |= {"APPTAINER_BINDPATH", "SINGULARITY_BINDPATH"}


def size(node, job_id):
    """A slice's share of memory, and of compute in percent."""
    status = node.status()
    (grant,) = next(one for one in status["slices"] if one["name"] == f"slurm-{job_id}")["gpus"]
    usable = status["gpus"][grant["index"]]["memory_usable"]
    return pytest.approx(grant["memory_limit"] / usable, abs=0.001), grant["compute_limit"]


def test_an_mps_job_is_held_to_its_fraction_under_an_mps_server_of_its_users(cluster):
    node = cluster()
    job = node.job("--gres=mps:25").init()
    assert node.slices()[job.id]["mode"] == "overlap"
    assert size(node, job.id) == (0.25, 25)
    assert job.uuids() == [node.gpu(0)["uuid"]]
    assert job.meminfo()[1] == node.slices()[job.id]["gpus"][0]["memory_limit"]
    assert [job.try_alloc(3 * GiB), job.try_alloc(1 * GiB)] == [0, OUT_OF_MEMORY]
    assert job.ok("cuDeviceGetAttribute", Out("i"), SM_COUNT, 0) in (26, 27)
    assert node.path(f"/proc/{node.mps_server(job)}").stat().st_uid == ALICE
    assert job.exit() == 0
    node.wait_for_end()
    assert node.slices() == {}


def test_an_mps_job_that_takes_all_of_a_gpu_still_gets_mps(cluster):
    node = cluster()
    job = node.job("--gres=mps:100").init()
    assert node.mps_server(job)
    assert size(node, job.id) == (1, 100)


def test_shard_jobs_are_isolated_and_fill_a_gpu_exactly(cluster):
    node = cluster("shard")
    small, large = node.job("--gres=shard:1").init(), node.job("--gres=shard:3", uid=BOB).init()
    assert [size(node, small.id), size(node, large.id)] == [(0.25, 25), (0.75, 75)]
    assert {one["mode"] for one in node.slices().values()} == {"isolated"}
    assert small.uuids() == large.uuids() == [node.gpu(0)["uuid"]]
    assert [small.try_alloc(4 * GiB), large.try_alloc(11 * GiB)] == [OUT_OF_MEMORY, 0]
    assert node.mps_servers() == {}
    assert not OURS & node.environment("--gres=gpu:1").keys()


def test_ids_follow_gres_conf_and_each_gpu_has_its_own_number_of_shards(cluster):
    gres = """
        Name=gpu Type=sim File={dir}/nvidia7
        Name=gpu Type=sim File={dir}/nvidia[2,4]
        Name=shard Count=2 File={dir}/nvidia2
        Name=shard Count=4 File={dir}/nvidia4
        Name=shard Count=8 File={dir}/nvidia7
    """
    node = cluster("shard", gpus=3, shares=14, gres=gres)
    jobs = [node.job(f"--gres=shard:{count}") for count in (7, 3, 1, 1)]
    found = [(job.uuids(), size(node, job.id)[1]) for job in jobs]
    expected = [(7, 87.5), (4, 75), (7, 12.5), (2, 50)]
    assert found == [([node.gpu(minor)["uuid"]], percent) for minor, percent in expected]


def test_shards_that_do_not_divide_evenly_are_counted_as_slurm_deals_them(cluster):
    node = cluster("shard", gpus=3, shares=14, gres="Name=gpu Type=sim File={dir}/nvidia[0-2]")
    jobs = [node.job(f"--gres=shard:{count}") for count in (5, 5, 4)]
    assert [size(node, job.id)[1] for job in jobs] == [100, 100, 100]


def test_steps_share_one_slice_and_tasks_divide_their_steps_percentage(cluster):
    node = cluster()
    job_id = node.allocate("--gres=mps:40", "-n4")
    step = [f"--jobid={job_id}", "--overlap"]
    first, second = node.job(*step, "-n1").init(), node.job(*step, "-n1").init()
    assert [first.try_alloc(3 * GiB), second.try_alloc(3 * GiB)] == [0, OUT_OF_MEMORY]
    assert list(node.slices()) == [job_id]

    sms = (
        "import ctypes; cuda, n = ctypes.CDLL('libcuda.so.1'), ctypes.c_int(); cuda.cuInit(0);"
        f"cuda.cuDeviceGetAttribute(ctypes.byref(n), {SM_COUNT}, 0); print(n.value)"
    )
    assert node.srun(*step, "-n4", PYTHON, "-c", sms).stdout.split() == ["10"] * 4
    smaller = node.srun(*step, "-n2", "--gres=mps:10", "printenv", PERCENTAGE)
    assert smaller.stdout.split() == ["5", "5"]
    assert not OURS & node.environment(*step, "-n1", "--gres=none").keys()


def test_a_batch_script_and_its_steps_are_in_the_same_slice(cluster):
    node = cluster()
    show = f"printenv GPUSLICE_SLICE LD_PRELOAD {PERCENTAGE} | xargs"
    job_id = node.sbatch(f"{show}; srun sh -c '{show}'", "--gres=mps:30", "-n2")
    node.wait_for_end()
    script, *tasks = (line.split() for line in node.output(job_id).splitlines())
    assert script[2] == "30"
    assert tasks == [[*script[:2], "15"]] * 2


@pytest.mark.parametrize(("sharing", "count"), [("mps", 25), ("shard", 1)])
def test_the_users_variables_cannot_enlarge_a_slice(cluster, sharing, count):
    node = cluster(sharing)
    env = {
        PERCENTAGE: 100,
        "SLURM_SHARDS_ON_NODE": 4,
        "CUDA_VISIBLE_DEVICES": "0,1,2",
        "CUDA_MPS_PIPE_DIRECTORY": "/tmp",
        "GPUSLICE_STATE_DIR": "/tmp",
        "GPUSLICE_SLICE": "/tmp",
    }
    job = node.job(f"--gres={sharing}:{count}", env=env).init()
    assert size(node, job.id) == (0.25, 25)
    assert job.uuids() == [node.gpu(0)["uuid"]]
    assert job.try_alloc(4 * GiB) == OUT_OF_MEMORY


def test_a_name_with_lines_like_scontrols_fails_its_job_and_is_not_believed(cluster):
    node = cluster("shard")
    name = "a\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)\nJobId=99 JobName=b"
    result = node.srun("--gres=shard:1", f"--job-name={name}", "echo", "started", check=False)
    assert result.returncode != 0
    assert "line breaks" in result.stdout
    assert "started" not in result.stdout
    node.wait_for_end()
    assert node.node_state() == "idle"


def test_every_task_of_an_array_gets_its_own_slice(cluster):
    node = cluster("shard")
    first = int(node.sbatch("printenv GPUSLICE_SLICE", "--gres=shard:1", "--array=1-3"))
    node.wait_for_end()
    slices = {node.output(str(first + offset)) for offset in range(3)}
    assert [one.startswith("/run/gpuslice/") for one in slices] == [True] * 3


def test_a_second_user_on_a_gpu_runs_isolated_and_does_not_hang(cluster):
    node = cluster()
    alices, bobs = node.job("--gres=mps:50").init(), node.job("--gres=mps:50", uid=BOB).init()
    elsewhere = node.job("--gres=mps:50", uid=BOB).init()
    assert alices.uuids() == bobs.uuids() != elsewhere.uuids()
    assert "another user" in node.slices()[bobs.id]["mode_reason"]
    assert node.mps_server(bobs) is None
    assert size(node, bobs.id) == (0.5, 50)
    owners = [
        node.path(f"/proc/{node.mps_server(job)}").stat().st_uid for job in (alices, elsewhere)
    ]
    assert owners == [ALICE, BOB]


def test_mps_moves_with_the_jobs_to_another_gpu_and_another_user(cluster):
    node = cluster(gres="Name=gpu Type=sim File={dir}/nvidia[0-11]")
    node.srun("--gres=mps:50", "gpuslice-load", "--kernels=1")
    node.wait_for_end()
    assert list(node.mps_servers()) == [0]
    node.job("--gres=gpu:1")
    for uid in (ALICE, BOB):
        job = node.job("--gres=mps:50", uid=uid).init()
        assert node.mps_servers() == {1: node.mps_server(job)}
        assert node.path(f"/proc/{node.mps_server(job)}").stat().st_uid == uid
        job.exit()
        node.wait_for_end(job.id)


def test_jobs_with_whole_gpus_or_none_are_untouched(cluster):
    node = cluster()
    requests = [[], ["--gres=gpu:2"], ["--exclusive"]]

    def environments():
        found = []
        for request in requests:
            env = node.environment(*request)
            found.append({k: v for k, v in env.items() if "GPU" in k or "SLURM" not in k})
            node.wait_for_end()
        return found

    with_hooks = environments()
    for hook in ("prolog", "epilog", "taskprolog"):
        node.set_hook(hook, "true")
    assert with_hooks == environments()


def test_a_job_submitted_from_a_slice_does_not_inherit_it(cluster):
    node = cluster()
    inner = f"sbatch --parsable --output={node.dir}/out/%j --wrap=env"
    job_ids = node.srun("--gres=mps:10", "sh", "-c", f"{inner} --gres=gpu:1; {inner}").stdout
    node.wait_for_end()
    for job_id in job_ids.split():
        names = {line.split("=")[0] for line in node.output(job_id).splitlines()}
        assert names & (OURS | {"SLURM_JOB_ID"}) == {"CUDA_DEVICE_ORDER", "SLURM_JOB_ID"}


@pytest.mark.parametrize("constrained", [False, True])
def test_a_job_on_a_later_gpu_gets_that_gpu(cluster, constrained):
    node = cluster(constrain_devices=constrained)
    node.allocate("--gres=gpu:10")
    whole = node.job("--gres=gpu:1", uid=BOB)
    job = node.job("--gres=mps:25").init()
    assert whole.eval("os.environ['CUDA_VISIBLE_DEVICES']") == ("0" if constrained else "10")
    assert node.slices()[whole.id]["gpus"][0]["uuid"] == node.gpu(10)["uuid"]
    assert job.uuids() == [node.gpu(11)["uuid"]]
    assert job.eval("os.environ['CUDA_VISIBLE_DEVICES']") == "0"
    job.alloc(512 * MiB)
    assert node.mps_servers() == {11: node.mps_server(job)}


def test_uuids_name_gpus_as_well_as_ids_do(cluster):
    node = cluster()
    uuid = node.gpu(5)["uuid"]
    node.set_hook("prolog", f"CUDA_VISIBLE_DEVICES={uuid} exec $HOOK")
    assert node.job("--gres=mps:25").init().uuids() == [uuid]


def test_detected_gpus_are_numbered_in_pci_order(cluster):
    node = cluster()
    for job_id, (gres, index) in enumerate(
        [("", 1), ("Name=gpu File=/dev/nvidia[0-11]", 1), ("NodeName=n2 Name=gpu File=/a", 1)], 1
    ):
        (node.dir / "gres.conf").write_text(f"AutoDetect=nvml\n{gres}")
        node.hook("prolog", job_id, SLURM_JOB_GPUS=1, **{PERCENTAGE: 10})
        assert node.slices()[str(job_id)]["gpus"][0]["index"] == index


def test_a_burst_of_jobs_from_two_users_all_run_and_leave_nothing(cluster):
    node = cluster()

    def run(number):
        request = "--gres=gpu:1" if number % 4 == 0 else "--gres=mps:34"
        node.srun(request, "gpuslice-load", "--kernels=5", uid=(ALICE, BOB)[number % 2])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(run, range(12)))
    node.wait_for_end()
    assert node.node_state() == "idle"
    ended = json.loads(node.run("gpuslice", "ls", "--all", "--json").stdout)["slices"]
    assert {one["state"] for one in ended} == {"ended"}
    assert len({one["name"] for one in ended}) == 12
    assert list(node.path("/run/gpuslice/standing-leases").glob("slurm-*")) == []


def test_shards_are_read_from_later_releases_listings_and_for_this_node_alone(cluster):
    node = cluster("shard")
    listing = """JobId=7 JobName=a
     Nodes=n[10-11] CPU_IDs=0 Mem=0 GRES=shard:a100:8(8/8,0/8)
     Nodes=m1,n[1-2,4] CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),shard:a100:3(0/8,3/10)"""
    node.replace_scontrol(f"echo '{listing}'")
    node.hook("prolog", 7, SLURM_JOB_GPUS=1)
    assert size(node, 7) == (0.3, 30)


def test_a_task_finds_its_slice_when_slurm_job_id_is_that_of_another_part_of_its_job(cluster):
    node = cluster()
    node.set_hook("taskprolog", "SLURM_JOB_ID=99 exec $HOOK")
    assert node.environment("--gres=mps:10").keys() >= OURS
