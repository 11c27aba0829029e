"""The guides to serving, sweeps, notebooks and a shared machine, each from its start to its end."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from guides.page import OFFLINE, Page, add_program, environment
from support import BUILD, ROOT, GiB, require, require_root, wait_until
from support.agent import Agent, gpu, hold, ls, refusal, run, slices, start

HERE = Path(__file__).parent
PROMETHEUS = BUILD / "deps/prometheus/usr/bin/prometheus"
ADA, STUDENT = 61001, 61002

# `make test-engines` runs the real one.
SERVER = """
gpuslice-load --memory 1G --kernels 1 && echo "$2: startup complete" && exec sleep 600
"""


def states(box):
    return {name: entry["state"] for name, entry in slices(box).items()}


def test_serving(machine, tmp_path):
    box, page = machine(), Page("serving.md")
    add_program(tmp_path, "vllm", SERVER)
    env = environment(box, tmp_path)
    assert page.run(box, "Start them", env=env).stdout.startswith("chat\ncode\nchat-model: startup")
    rival = start(box, "--share 1/2 --wait", stderr=subprocess.PIPE)
    assert "waiting" in rival.process.stderr.readline()

    assert "its room is kept" in page.run(box, "Restart one", env=env).stdout
    assert (states(box), ls(box)["queued"]) == ({"code": "running", "chat": "running"}, 1)
    rival.process.kill()
    assert "code-model: startup complete" in page.run(box, "Stop them", env=env).stdout
    assert states(box) == {}


def test_a_sweep(machine, tmp_path):
    box, page = machine(gpus="2x16GiB"), Page("sweep.md")
    page.save_scripts(tmp_path)
    shutil.copy(HERE / "train.py", tmp_path)
    how = {"env": environment(box, tmp_path), "cwd": tmp_path}
    assert re.search(r"probe .* 2\.3 GiB", page.run(box, "Find the size", **how).stdout)
    assert "1 succeeded only with more memory" in page.run(box, "Run the trials", **how).stdout
    lines = json.loads((tmp_path / "results.json").read_text())["lines"]
    assert [line["status"] for line in lines] == ["succeeded_earlier"] * 3 + ["succeeded"]
    assert (
        page.run(box, "From Python", **how).stdout
        == "16 0.0625\n64 0.015625\n512 needs 32 GiB or more\n"
    )


def test_notebooks(machine, tmp_path):
    require_root()
    box, page = machine(), Page("notebooks.md")
    ls(box)
    env = {**environment(box, tmp_path), "XDG_DATA_HOME": None, "JUPYTER_DATA_DIR": None}

    def notebook(*cells):
        client = (sys.executable, HERE / "notebook.py")
        return json.loads(
            box.run(*OFFLINE, *client, *cells, env=env, cwd=HERE, check=True, timeout=150).stdout
        )

    page.run(box, "Install a kernel", env=env)
    kernel = tmp_path / ".local/share/jupyter/kernels/gpuslice"
    assert f'"{json.loads((kernel / "kernel.json").read_text())["display_name"]}"' in page.text
    show, resize = page.blocks("python")
    trial = "from train import train; train(128)"
    shown, too_large, _, fits = notebook(show, trial, resize, trial)
    assert re.sub(r"-\d+", "-4711", shown[1]) + "\n" == page.blocks("text")[0]
    assert (too_large[0], fits[0]) == ("error", "ok")

    hold(box, "--memory 14G --mode isolated --wait")
    for status, text in notebook("1 + 1", "!echo ran"):
        assert (status, text + "\n") == ("error", page.blocks("text")[1])
    page.run(box, "Remove the kernel", env=env)
    assert not kernel.exists()


def test_a_shared_machine(machine, tmp_path):
    require_root()
    box, page = machine(gpus="4x16GiB"), Page("shared-machine.md")
    # In the agent's own /etc, there is a group of students.
    (tmp_path / "passwd").write_text(f"ada:x:{ADA}:{ADA}::/:\nsam:x:{STUDENT}:{STUDENT}::/:\n")
    (tmp_path / "group").write_text("students:x:61100:sam\n")
    binds = "".join(f"mount --bind {tmp_path}/{name} /etc/{name}; " for name in ("passwd", "group"))
    agent = shutil.which("gpusliced", path=box.env["PATH"])
    add_program(
        tmp_path,
        "gpusliced",
        f"""exec unshare --mount sh -ec '{binds} exec {agent} "$@"' sh "$@" """,
    )
    add_program(tmp_path, "sudo", 'exec "$@"')
    box.env["PATH"] = f"{tmp_path}:{box.env['PATH']}"
    config = Agent(box, tmp_path, page.blocks("yaml")[0]).config
    page.text = page.text.replace("/etc/gpuslice/config.yaml", str(config))
    page.run(box, "Set limits")

    assert "leaves it out" in refusal(run(box, "--gpu 3 --memory 1G --wait"))
    assert "the limit is 12 GiB" in refusal(run(box, "--memory 13G", uid=ADA))
    assert "counts as 100%" in refusal(run(box, "--memory 1G", uid=STUDENT))
    hold(box, "--name train --memory 8G --gpu 1", uid=ADA).init()
    hold(box, "--name train --memory 1G --compute 50 --gpu 0", uid=STUDENT)
    assert [round(entry["seconds_left"] / 3600) for entry in ls(box)["slices"]] == [8, 2]

    assert re.search(r"(?m)^ada +1 ", page.run(box, "See who uses what", cwd=tmp_path).stdout)
    with (tmp_path / "month.csv").open() as month:
        assert {(row["user"], row["name"]) for row in csv.DictReader(month)} == {
            ("ada", "train"),
            ("sam", "train"),
        }
    assert [entry["user"] for entry in ls(box)["slices"]] == ["sam"]
    assert "GPU 1: drained: fan, ticket 4821" in page.run(box, "Take a GPU out for repair").stdout
    assert "drained" not in gpu(box, 1)


def test_every_query_of_the_dashboard_has_an_answer_from_prometheus(machine, tmp_path):
    require_root()
    require(PROMETHEUS.exists(), "needs prometheus; run tools/install-deps test")
    box = machine()
    hold(box, "--memory 4G --mode isolated").init().alloc(GiB)
    start(box, "--wait")
    wait_until(lambda: ls(box)["queued"])
    config = (
        Page("shared-machine.md")
        .blocks("yaml")[1]
        .replace("/usr/share/gpuslice", str(ROOT / "deploy"))
    )
    (tmp_path / "prometheus.yaml").write_text("global: {scrape_interval: 1s}\n" + config)
    servers = f"""
        gpuslice metrics --listen 9835 &
        exec {PROMETHEUS} --config.file=prometheus.yaml --web.listen-address=127.0.0.1:9090"""
    server = box.popen(*OFFLINE, "sh", "-c", servers, cwd=tmp_path, stderr=subprocess.PIPE)
    assert any("ready to receive" in line for line in server.stderr)

    def answer(query):
        for name, value in (("$instance", ".*"), ("$__rate_interval", "1m"), ("$__range", "1h")):
            query = query.replace(name, value)
        promtool = (
            PROMETHEUS.with_name("promtool"),
            "query",
            "instant",
            "--format=json",
            "http://127.0.0.1:9090",
        )
        result = box.run("nsenter", f"--target={server.pid}", "--net", *promtool, query, check=True)
        return [float(sample["value"][1]) for sample in json.loads(result.stdout)]

    wait_until(lambda: answer("rate(gpuslice_queue_length[1m])"), "two scrapes", timeout=90)
    dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
    answers = {
        (panel["title"], target["refId"]): answer(target["expr"])
        for panel in dashboard["panels"]
        for target in panel["targets"]
    }
    assert [key for key, values in answers.items() if not values] == []
    assert (
        answers["GPUs in service", "A"] == answers["Slices", "A"] == answers["Queued", "A"] == [1]
    )
    assert answers["Longest wait", "A"][0] > 0
    assert round(answers["Memory granted", "A"][0], 2) == 0.25
