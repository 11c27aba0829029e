"""What the chart makes of its values, which needs no cluster."""

import json
import re
import subprocess

import pytest
from kubernetes.cluster import CHART, HELM
from support import require


def template(values):
    require(HELM.exists(), "needs deps/test-kubernetes.conda")
    command = [HELM, "template", "g", CHART, "--set=image.repository=x", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def fields(values, key):
    """Each of the manifests' values for a key, where the chart writes that as JSON."""
    result = template(values)
    assert result.returncode == 0, result.stderr
    return [
        json.loads(text) for text in re.findall(rf"^ *{key}: (.*)", result.stdout, re.MULTILINE)
    ]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"config": "x", "configMap": {"name": "y"}}, "not both"),
        ({"config": {"name": "y", "map": {"a": "x"}}}, "not both"),
        ({"config": {"name": "y"}}, "set config.default"),
        ({"config": {"default": "b"}}, "needs config.map"),
        ({"config": {"default": "b", "map": {"a": "x"}}}, "config.map has only a"),
        ({"config": {"data": {"a": "x"}}}, "needs config.create"),
        ({"config": {"map": {"a": "x"}, "sharing": {"mps": {}}}}, "config.sharing belongs in"),
        ({"oldestScheduler": "v34"}, "oldestScheduler"),
        ({"hostPaths": {"mpsShm": "/dev/shm"}}, "mpsShm"),
        ({"migStrategy": "mixed"}, "migStrategy"),
        ({"driver": "cdi"}, "driver"),
    ],
)
def test_the_chart_names_a_value_that_it_cannot_use(values, complaint):
    result = template(values)
    assert result.returncode != 0 and complaint in result.stderr


def test_the_chart_needs_an_image():
    require(HELM.exists(), "needs deps/test-kubernetes.conda")
    result = subprocess.run([HELM, "template", CHART], capture_output=True, text=True)
    assert result.returncode != 0 and "set image.repository" in result.stderr


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"gpuslice": {"mode": "isolated"}}, ["config.yaml"]),
        ({"name": "", "map": {}, "default": ""}, ["config.yaml"]),
        ({"name": "theirs", "default": "any"}, ["any"]),
        ({"create": True, "name": "ts", "default": "a", "data": {"a": "x", "b": "y"}}, ["a", "b"]),
        ({"map": {"only": "x"}}, ["only"]),
        ({"map": {"a": "x", "default": "y"}}, ["default", "a"]),
        ({"map": {"a": "x", "b": "y"}, "default": "b"}, ["b", "a"]),
        ({"map": {"a": "x", "b": "y"}}, ["a", "b"]),
    ],
)
def test_nvidias_values_give_a_daemon_set_for_each_file(config, files):
    commands = r'\[gpusliced, --config, "/etc/gpuslice/(.*)"\]'
    assert re.findall(commands, template({"config": config}).stdout) == files


def test_files_of_similar_names_get_daemon_sets_of_different_valid_names():
    manifests = template({"config": {"map": dict.fromkeys(["a_40", "a-40", "T4_"], "x")}}).stdout
    names = set(re.findall(r"kind: DaemonSet\nmetadata:\n  name: (.*)", manifests))
    assert len(names) == 4 and all(re.fullmatch(r"[a-z0-9-]*[a-z0-9]", name) for name in names)


def test_both_pods_take_annotations():
    ours = {"nvidia.cdi.k8s.io/container.agent": "management.nvidia.com/gpu=all"}
    found = fields({"podAnnotations": ours}, "annotations")
    assert len(found) == 2 and all(ours.items() <= annotations.items() for annotations in found)


def test_each_term_of_the_users_affinity_gives_way_to_the_operator():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}, "podAffinity": {}}
    found = fields({"affinity": affinity}, "affinity")
    assert len(found) == 2 and found[0] == found[1] and "podAffinity" in found[0]
    paused = ["nvidia.com/gpu.deploy.device-plugin"]
    terms = found[0]["nodeAffinity"][required]["nodeSelectorTerms"]
    keys = [[expression["key"] for expression in term["matchExpressions"]] for term in terms]
    assert keys == [["a", *paused], ["b", *paused]]
