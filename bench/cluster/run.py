"""How much of a cluster's GPUs the real kube-scheduler allocates through the DRA driver.

TRACE is a directory with openb_node_list_gpu_node.csv and openb_pod_list_default.csv, from
Alibaba's cluster-trace-gpu-v2023. The method is that of "Beware of Fragmentation" (Weng and others,
USENIX ATC 2023): pods are drawn at random until they ask for 100% of the GPUs, and none ends.

The nodes are a seeded tenth of the trace's, as Node objects with no kubelet. nodes.cc makes their
ResourceSlices with the driver's code, and puts each placed claim to the agent's policy.

SEEDS=1,2 gives the samples, and SETTINGS=default,... the scheduler's. Exits 1 if the default
settings allocate under 90% on average, or if the policy would refuse any claim.
"""

from __future__ import annotations

import contextlib
import csv
import json
import os
import random
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubernetes.cluster import CHART, PODS, RESOURCES, ControlPlane
from support import BUILD, wait_until

TARGET = 90
PUBLISHED = {"random": 86.3, "best fit": 92.9, "FGD": 95.2}
CLAIMS = f"{RESOURCES}/namespaces/default/resourceclaims"
# The trace does not give its GPUs' memory. Pods ask for a part of a GPU, so any one size will do.
GPU_MIB = 16384


def scoring(strategy: str, *resources: str, balanced: bool = True) -> dict[str, Any]:
    weights = [{"name": name, "weight": 1} for name in resources]
    arguments = {"scoringStrategy": {"type": strategy, "resources": weights}}
    disabled = [] if balanced else [{"name": "NodeResourcesBalancedAllocation"}]
    return {
        "pluginConfig": [{"name": "NodeResourcesFit", "args": arguments}],
        "plugins": {"score": {"disabled": disabled}},
    }


PROFILES = {
    "default": {},
    "least-memory": scoring("LeastAllocated", "memory", balanced=False),
    "most-allocated": scoring("MostAllocated", "cpu", "memory"),
}


@dataclass(frozen=True)
class Pod:
    cpu_milli: int
    memory_mib: int
    num_gpu: int
    gpu_milli: int

    @property
    def gpus(self) -> float:
        return self.num_gpu * self.gpu_milli / 1000


@dataclass(frozen=True)
class Outcome:
    allocated: float  # percent of the GPUs
    placed: int  # claims
    refusals: list[str]


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def draw(trace: Path, seed: int) -> tuple[list[dict[str, str]], list[Pod]]:
    chance = random.Random(seed)
    every_node = read_table(trace / "openb_node_list_gpu_node.csv")
    every_pod = read_table(trace / "openb_pod_list_default.csv")
    nodes = chance.sample(every_node, len(every_node) // 10)
    pods: list[Pod] = []
    unasked: float = sum(int(node["gpu"]) for node in nodes)
    while unasked > 0:
        row = chance.choice(every_pod)
        pods.append(Pod(*(int(row[field]) for field in Pod.__dataclass_fields__)))
        unasked -= pods[-1].gpus
    return nodes, pods


class Replay:
    def __init__(self, cluster: ControlPlane, logic: subprocess.Popen) -> None:
        self.cluster, self.logic = cluster, logic
        self.minor = json.loads(cluster.request("/version"))["minor"]
        self.offered_mib = 0
        values = "--set=image.repository=x,driver=dra"
        render = ["helm", "template", CHART, values, "--show-only=templates/dra-class.yaml"]
        manifests = cluster.on_node(*render, node="control")
        cluster.on_node("kubectl", "create", "--filename=-", node="control", text=manifests)

    def ask(self, line: str) -> str:
        print(line, file=self.logic.stdin, flush=True)
        return self.logic.stdout.readline().strip()

    def add_node(self, row: dict[str, str]) -> None:
        room = {"cpu": f"{row['cpu_milli']}m", "memory": f"{row['memory_mib']}Mi", "pods": "1000"}
        node = {"metadata": {"name": row["sn"]}, "status": {"capacity": room, "allocatable": room}}
        uid = json.loads(self.cluster.request("/api/v1/nodes", "POST", node))["metadata"]["uid"]
        offer = json.loads(self.ask(f"node {row['sn']} {uid} {row['gpu']} {GPU_MIB} {self.minor}"))
        self.cluster.request(f"{RESOURCES}/resourceslices", "POST", offer)
        memory = offer["spec"]["devices"][-1]["capacity"]["memory"]["value"]
        self.offered_mib = int(memory.removesuffix("Mi"))

    def add_claim(self, name: str, pod: Pod) -> None:
        exactly: dict[str, Any] = {"deviceClassName": "gpu.gpuslice.io", "count": pod.num_gpu}
        if pod.gpu_milli < 1000:
            memory = f"{self.offered_mib * pod.gpu_milli // 1000}Mi"
            exactly["capacity"] = {
                "requests": {"memory": memory, "compute": -(-pod.gpu_milli // 10)}
            }
        spec = {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}
        self.cluster.request(CLAIMS, "POST", {"metadata": {"name": name}, "spec": spec})

    def add_pod(self, name: str, pod: Pod) -> None:
        requests = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.memory_mib}Mi"}
        spec = {"containers": [{"name": "main", "image": "x", "resources": {"requests": requests}}]}
        if pod.num_gpu:
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
        self.cluster.request(PODS, "POST", {"metadata": {"name": name}, "spec": spec})

    def is_bound(self, name: str) -> bool:
        """Waits for the scheduler's verdict."""

        def verdict() -> Any:
            pod = json.loads(self.cluster.request(f"{PODS}/{name}"))
            reasons = {condition.get("reason") for condition in pod["status"].get("conditions", [])}
            return ("nodeName" in pod["spec"] or "Unschedulable" in reasons) and pod

        return "nodeName" in wait_until(verdict, f"{name} to be scheduled", 600)["spec"]

    def run(self, nodes: list[dict[str, str]], pods: list[Pod]) -> Outcome:
        named = {f"pod-{number:05}": pod for number, pod in enumerate(pods)}
        for node in nodes:
            self.add_node(node)
        for name, pod in named.items():
            if pod.num_gpu:
                self.add_claim(name, pod)
        # One at a time, so that they are taken in order. As in the paper, each has one chance.
        bound = []
        for name, pod in named.items():
            self.add_pod(name, pod)
            if not self.is_bound(name):
                self.cluster.request(f"{PODS}/{name}", "DELETE")
            elif pod.num_gpu:
                bound.append(name)
        claims = self.cluster.items(CLAIMS)
        verdicts = {name: self.ask(f"claim {json.dumps(claims[name])}") for name in bound}
        allocated = sum(named[name].gpus for name in bound) / sum(int(n["gpu"]) for n in nodes)
        refusals = [f"{name}: {why}" for name, why in verdicts.items() if why != "granted"]
        return Outcome(100 * allocated, len(bound), refusals)


def replay(trace: Path, seed: int, profile: dict[str, Any]) -> Outcome:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    scheduler = f"profiles: [{json.dumps(profile)}]"
    with (
        contextlib.closing(ControlPlane(0, "DRAConsumableCapacity=true", scheduler)) as cluster,
        subprocess.Popen([BUILD / "tests/cluster-nodes"], text=True, **pipes) as logic,
    ):
        return Replay(cluster, logic).run(*draw(trace, seed))


def main() -> int:
    if os.geteuid() != 0 or not os.environ.get("TRACE"):
        print("cluster: skipped, since it needs root, and TRACE=DIR with Alibaba's trace")
        return 0
    trace = Path(os.environ["TRACE"])
    seeds = [int(seed) for seed in os.environ.get("SEEDS", "1,2").split(",")]
    settings = os.environ.get("SETTINGS", ",".join(PROFILES)).split(",")
    if unknown := set(settings) - set(PROFILES):
        sys.exit(f"cluster: SETTINGS has {', '.join(unknown)}; choose from {', '.join(PROFILES)}")
    try:
        draw(trace, 0)
    except (OSError, KeyError, ValueError) as error:
        sys.exit(f"cluster: {trace} does not hold the trace: {error!r}")
    subprocess.run(
        ["cmake", "--build", BUILD, "--target", "cluster-nodes"], check=True, stdout=sys.stderr
    )

    print("Percent of GPU capacity allocated at 100% demand, on a tenth of the trace's nodes")
    print(f"{'scheduler':16}{'mean':>6}{'claims':>8}{'refused':>9}  for seeds {seeds}")
    met = True
    for name in settings:
        outcomes = [replay(trace, seed, PROFILES[name]) for seed in seeds]
        mean = statistics.mean(outcome.allocated for outcome in outcomes)
        refusals = [refusal for outcome in outcomes for refusal in outcome.refusals]
        placed = sum(outcome.placed for outcome in outcomes)
        each = " ".join(f"{outcome.allocated:.1f}" for outcome in outcomes)
        print(
            f"{name:16}{mean:6.1f}{placed:8}{len(refusals):9}  {each}",
            *refusals,
            sep="\n",
            flush=True,
        )
        met = met and not refusals and (name != "default" or mean >= TARGET)
    print("published, on the whole trace:", ", ".join(f"{k} {v}" for k, v in PUBLISHED.items()))
    target = f"{TARGET}% by default and none refused" if "default" in settings else "none refused"
    print(f"target, {target}: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
