"""A Kubernetes booking that the release wrote, which needs no released program to test."""

import json
import shutil
import tempfile
from pathlib import Path

from kubernetes.fake_kubelet import Container
from kubernetes.test_plugin import GPU, LIBRARY, SLICE, UNDER_MPS, Node, sharing, size_of
from support import ROOT, require_root
from support.agent import slices

(SAMPLE,) = (ROOT / "tests/unit/formats/0.1.0").glob("*.booking")


def fields(text):
    head, call = text.splitlines()
    request = json.loads(call)["request"]
    return {"head": head, **request.pop("demand"), **request.pop("lease"), **request}


def test_its_container_starts_again_on_the_terms_that_it_was_admitted_with(machine, request):
    """It has two replicas out of four, though the node now has eight."""
    require_root()
    directory = Path(tempfile.mkdtemp(dir="/tmp"))
    request.addfinalizer(lambda: shutil.rmtree(directory))
    booking = directory / "plugin/bookings" / SAMPLE.name
    booking.parent.mkdir(mode=0o700, parents=True)
    shutil.copyfile(SAMPLE, booking)
    booked = fields(SAMPLE.read_text())
    node = Node(machine(), directory, sharing("mps", 8), keeper=False)
    request.addfinalizer(node.kubelet.stop)

    # kubelet has kept these paths since the container was admitted.
    mounts = {SLICE: booking.with_suffix(".slice"), LIBRARY: node.files / "libgpuslice-quota.so"}
    container = Container("train", GPU, booked["head"].split()[2:], {}, mounts)
    node.kubelet.containers.append(container)
    node.has_free(4)
    node.start(container)

    (listed,) = slices(node.box).values()
    assert (listed["lease"], listed["command"]) == (booked["key"], "nvidia.com/gpu: 2")
    assert (listed["mode"], listed["gpus"][0]["compute_limit"]) == ("overlap", 50)
    assert size_of(container) == UNDER_MPS // 2
    assert booked.items() <= fields(booking.read_text()).items()
