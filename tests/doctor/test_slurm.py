"""Each finding of `gpuslice doctor --slurm`, and the reading of Slurm's files."""

import re

import pytest
from doctor.report import assert_finds, assert_well, findings
from support import ROOT, Machine, public_build, require_root
from support.agent import Agent

SLURM_CONF = """\
ClusterName=lab
SelectType=select/cons_tres
GresTypes=gpu,mps
NodeName=login CPUs=4
NodeName=n[08-11] Gres=gpu:a100:4,mps:400
Prolog=HOOK
Epilog=HOOK
TaskProlog=HOOK
PrologEpilogTimeout=120
"""
GRES_CONF = """\
Name=gpu Type=a100 File=/dev/nvidia[0-3]
Name=mps Count=400 Flags=all_sharing
"""
LIMITS = "limits: {everyUser: {slices: 0}, users: {root: {}}}"


@pytest.fixture(scope="module")
def sim(tmp_path_factory):
    require_root()
    with Machine(gpus="4x16GiB", minor_order="reversed") as made:
        Agent(made, tmp_path_factory.mktemp("agent"), f"gpuslice:\n  {LIMITS}").wait_until_ready()
        yield made


@pytest.fixture
def doctor(sim, tmp_path):
    def run(slurm=SLURM_CONF, gres=GRES_CONF, **env):
        programs = public_build() / "bin"
        for name, text in (("slurm.conf", slurm), ("gres.conf", gres)):
            text = text.replace("HOOK", str(programs / "gpuslice-slurm"))
            (tmp_path / name).write_text(text.replace("DIR", str(tmp_path)))
        env = {"SLURM_CONF": tmp_path / "slurm.conf", **env}
        return sim.run(programs / "gpuslice", "doctor", "--slurm", env=env)

    return run


def test_a_sound_configuration_passes(doctor):
    result = doctor()
    assert_well(result)
    assert_finds(result, "ok", "gives n08 Gres=gpu:a100:4,mps:400")
    assert_finds(result, "ok", "nvidia-smi's 3,2,1,0")


@pytest.mark.parametrize(
    ("old", "new", "level", "texts"),
    [
        (" Type=a100", "", "problem", ["gres.conf line 1 has no Type=", "Type=a100"]),
        ("mps:400", "mps:400,shard:8", "problem", ["mps together with shards", "only one"]),
        (" Flags=all_sharing", "", "warning", ["add Flags=all_sharing to", "gres.conf line 2"]),
        ("Name=mps", "#", "warning", ["Name=mps Count=400 Flags=all_sharing"]),
        ("PrologEpilogTimeout=120", "", "warning", ["no prolog timeout", "Timeout=120"]),
        ("PrologEpilogTimeout=120", "PrologTimeout=120", "warning", ["no prolog timeout"]),
        ("Timeout=120", "Timeout=10", "warning", ["timeout of 10s", "Timeout=120"]),
        ("TaskProlog=HOOK", "", "problem", ["no TaskProlog", "TaskProlog=/", "gpuslice-slurm"]),
        ("Epilog=HOOK", "Epilog=/bin/true", "problem", ["/bin/true does not run", "exec /"]),
        ("Epilog=HOOK", "Epilog=/gone/gpuslice-slurm", "problem", ["does not run"]),
        ("gpu,mps", "gpu", "problem", ["GresTypes does not list mps", "GresTypes=gpu,mps"]),
        ("cons_tres", "linear", "problem", ["cannot schedule mps", "select/cons_tres"]),
        (",mps:400", "", "warning", ["neither mps nor shards", "Gres=gpu:a100:4,mps:400"]),
        ("Gres=gpu:a100:4,mps:400", "", "problem", ["no GPUs", "Gres=gpu:TYPE:COUNT"]),
        ("Name=gpu", "#", "problem", ["gives no File=", "File=/dev/nvidia[0-3]"]),
        ("[0-3]", "[1-4]", "problem", ["Slurm's GPU 3 matches none of the 4", "File="]),
        ("[0-3]", "[3-0]", "problem", ["'/dev/nvidia[3-0]' is not a list"]),
        ("n[08-11]", "n[08-11", "problem", ["is not a list of names"]),
        ("n[08-11]", "n[1-4000000000]", "problem", ["is not a list of names"]),
        ("ClusterName=lab", "Include slurm.conf", "problem", ["line 1 includes files without end"]),
        ("ClusterName=lab", "Include gone.conf", "problem", ["cannot read", "gone.conf"]),
    ],
)
def test_a_trap_is_named_with_its_fix(doctor, old, new, level, texts):
    result = doctor(SLURM_CONF.replace(old, new), GRES_CONF.replace(old, new))
    assert_finds(result, level, *texts)


def test_the_lines_that_it_prints_are_all_that_a_plain_cluster_lacks(doctor):
    slurm = "GresTypes=gpu,mps\nNodeName=n1 Gres=gpu:4,mps:400\n"
    lines = re.findall(r"^ {13}(\S.*\n)", doctor(slurm, "").stdout, re.MULTILINE)
    for_gres = [line for line in lines if " Name=" in line]
    for_slurm = [line for line in lines if line not in for_gres]
    assert_well(doctor(slurm + "".join(for_slurm), "".join(for_gres)))


def test_the_manuals_configuration_passes(doctor):
    manual = (ROOT / "docs/guides/slurm.md").read_text().replace("/usr/bin/gpuslice-slurm", "HOOK")
    slurm, gres = (
        re.search(rf"# {name}\n(.*?)```", manual, re.DOTALL)[1]
        for name in ("slurm.conf", "gres.conf")
    )
    assert_well(doctor(slurm, gres))


def test_shards_and_detected_gpus_need_no_more_lines(doctor):
    result = doctor(SLURM_CONF.replace("mps", "shard"), "AutoDetect=nvml")
    assert_well(result)
    assert_finds(result, "ok", "nvidia-smi's 0,1,2,3")


def test_sockets_after_a_count_are_ignored_as_slurm_ignores_them(doctor):
    slurm = SLURM_CONF.replace("mps", "shard").replace("a100:4", "a100:4(S:0-1)")
    assert_finds(doctor(slurm, "AutoDetect=nvml"), "ok", "nvidia-smi's 0,1,2,3")


def test_a_detected_gpu_that_has_gone_is_not_replaced_by_its_neighbour(doctor):
    result = doctor(SLURM_CONF.replace("a100:4", "a100:5"), "AutoDetect=nvml")
    assert_finds(result, "problem", "matches none")


def test_includes_defaults_comments_and_any_case_are_read_as_slurm_reads_them(doctor, tmp_path):
    (tmp_path / "lab-nodes.conf").write_text(
        "nodename=DEFAULT CPUs=8 \\\r\n  gres=gpu:a100:2,gpu:t4:2,mps:1K # was mps:4,shard:4\r\n"
        'NodeName=rack[1-2]n[08-11] Reason="not Gres=shard:4"\r\n'
    )
    slurm = re.sub("NodeName.*", "", SLURM_CONF) + "INCLUDE %c-nodes.conf"
    gres = """
        AutoDetect=nvml
        NodeName=rack1n[08-11],rack2n[1,100] Name=gpu File=/dev/nvidia9
        NodeName=rack2n[09-10] AutoDetect=off name=GPU Cores=0-3 file=/dev/nvidia[2,0]
        NodeName=rack2n10 Name=gpu type=t4 File=/dev/nvidia1,/dev/nvidia3
        Name=mps Count=1K Flags=nvidia_gpu_env,ALL_SHARING
    """
    result = doctor(slurm, gres, SLURMD_NODENAME="rack2n10")
    assert_well(result)
    assert_finds(result, "ok", "nvidia-smi's 1,3,2,0")


def test_a_sites_own_scripts_may_run_the_hook_but_not_mps(doctor, tmp_path):
    def scripts(*bodies):
        for number, body in enumerate(bodies):
            (tmp_path / f"prolog{number}").write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / f"prolog{number}").chmod(0o755)
        return doctor(SLURM_CONF.replace("\nProlog=HOOK", "\nProlog=DIR/prolog*"))

    assert_well(scripts("true", "exec /usr/bin/gpuslice-slurm"))
    assert_finds(scripts("true", "# gpuslice-slurm"), "problem", "does not run")
    assert_finds(scripts("nvidia-cuda-mps-control -d", "gpuslice-slurm"), "problem", "runs MPS")


def test_a_missing_slurm_conf(doctor):
    result = doctor(SLURM_CONF="/gone/slurm.conf")
    assert_finds(result, "problem", "cannot read /gone/slurm.conf", "SLURM_CONF")


def test_a_node_with_no_system_agent(doctor, sim):
    result = doctor(GPUSLICE_STATE_DIR=sim.state_dir / "other")
    assert_finds(result, "problem", "would drain this node", "systemctl enable")
    whole_gpus = SLURM_CONF.replace(",mps:400", "")
    assert findings(doctor(whole_gpus, GPUSLICE_STATE_DIR=sim.state_dir / "other"), "problem") == []


def test_an_agent_that_lets_users_take_gpus_behind_slurms_back(doctor, tmp_path):
    with Machine(gpus="4x16GiB") as other:
        Agent(other, tmp_path).wait_until_ready()
        result = doctor(GPUSLICE_STATE_DIR=other.state_dir)
    assert_finds(result, "problem", "take GPUs from Slurm's jobs", LIMITS)


@pytest.mark.parametrize("lines", ["", GRES_CONF.replace("[0-3]", "[2,3,0,1]")])
def test_autodetect_nvidia_numbers_gpus_by_their_files(doctor, lines):
    result = doctor(SLURM_CONF.replace("mps", "shard"), f"AutoDetect=nvidia\n{lines}")
    assert_finds(result, "ok", "nvidia-smi's 3,2,1,0")


NO_HOOKS = re.sub(".*=HOOK\n", "", SLURM_CONF)
OURS = "required DIR/spank_gpuslice.so HOOK"
PYXIS = "include plugstack.conf.d/*"


@pytest.mark.parametrize(
    ("slurm", "plugins", "level", "texts"),
    [
        (NO_HOOKS, [f"{OURS}\r", f"# {PYXIS}"], "ok", ["line 1 runs gpuslice-slurm as a SPANK"]),
        (SLURM_CONF, [PYXIS], "problem", ["pyxis.conf line 1", "TaskProlog makes", "cc -shared"]),
        (SLURM_CONF, [OURS], "problem", ["both the TaskProlog and the plugin"]),
        (NO_HOOKS, [PYXIS, OURS], "problem", ["Pyxis comes before", "move"]),
        (NO_HOOKS, [OURS.replace("required", "optional")], "problem", ["is optional"]),
        (NO_HOOKS, [OURS.replace("DIR", "/gone")], "problem", ["not there", "cc -shared"]),
        (NO_HOOKS, [OURS.replace("HOOK", "/bin/true")], "problem", ["runs /bin/true"]),
        (NO_HOOKS + "PlugStackConfig=/gone\n", [OURS], "problem", ["there is no Prolog"]),
        (SLURM_CONF, ["include plugstack.conf"], "problem", ["without end"]),
        (SLURM_CONF, ["required tmp.so mount=/dev/shm"], "warning", ["private /dev/shm"]),
        (
            SLURM_CONF + "JobContainerType=job_container/tmpfs\n",
            [],
            "warning",
            ["private /dev/shm"],
        ),
    ],
)
def test_plugstack_conf_and_the_traps_of_containers(doctor, tmp_path, slurm, plugins, level, texts):
    (tmp_path / "spank_gpuslice.so").touch()
    (tmp_path / "plugstack.conf.d").mkdir()
    (tmp_path / "plugstack.conf.d/pyxis.conf").write_text("required spank_pyxis.so\n")
    text = "\n".join(plugins).replace("HOOK", str(public_build() / "bin/gpuslice-slurm"))
    (tmp_path / "plugstack.conf").write_text(text.replace("DIR", str(tmp_path)))
    assert_finds(doctor(slurm), level, *texts)


def test_a_job_container_that_leaves_dev_shm_alone_is_no_trap(doctor, tmp_path):
    (tmp_path / "job_container.conf").write_text("BasePath=/scratch\nDirs=/tmp\n")
    assert_well(doctor(SLURM_CONF + "JobContainerType=job_container/tmpfs\n"))
