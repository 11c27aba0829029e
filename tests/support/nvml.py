"""The kinds of NVML that real machines have, and all the ways to ask one about processes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from support.conditions import require_root
from support.job import Job, Out

NOT_FOUND = 6
CONTAINER = ("unshare", "--pid", "--kill-child", "--mount-proc")
# The job is the container's second process.
CONTAINER_WITH_INIT = (*CONTAINER, "sh", "-c", '"$@"; exit', "sh")


@dataclass(frozen=True)
class World:
    """A machine's knobs, and where its jobs run."""

    knobs: dict[str, Any]
    place: tuple[str, ...] = ()
    has_figures: bool = True  # NVML tells a job what it holds itself.

    @property
    def prefix(self) -> tuple[str, ...]:
        if self.place:
            require_root()
        return self.place


WORLDS = {
    "host": World({}),
    "container": World({}, CONTAINER),
    "container on 535": World({"nvml_pids": "host"}, CONTAINER),
    "container on 550": World({"nvml_pids": "namespace_zero"}, CONTAINER, False),
    "repeated PIDs": World({"nvml_entries": "context"}, CONTAINER_WITH_INIT),
    "zeros": World({"nvml_figures": "zero"}, has_figures=False),
    "WSL2, no figures": World({"nvml_figures": "unavailable"}, has_figures=False),
    "WSL2, no lists": World({"nvml_entries": "none"}, has_figures=False),
    "gVisor": World({"nvml_pids": "one"}, has_figures=False),
    "gVisor, one entry": World({"nvml_pids": "one", "nvml_entries": "pid"}, has_figures=False),
}

ROOM = 16
VERSIONS = {"": "IQ", "_v2": "IQII", "_v3": "IQII"}
DETAIL_MODES = {"Compute": 0, "Graphics": 1, "MPSCompute": 2}
PRIVATE_ENTRIES = {"Compute": 213, "MPSCompute": 214, "Graphics": 215}
PRIVATE_TABLE = bytes.fromhex("c4fe3e6cc98f6c4ea327ee696e12f7c4")


def _records(count: int, fields: list, width: int) -> list[tuple]:
    return [tuple(fields[i * width : (i + 1) * width]) for i in range(count)]


def entries(job: Job, kind: str = "Compute", version: str = "", layout: str = "") -> list[tuple]:
    """The PID and bytes of each entry in a list, repeats included."""
    layout = layout or VERSIONS[version]
    name = f"nvmlDeviceGet{kind}RunningProcesses{version}"
    count, *fields = job.ok(name, job.nvml_device(), Out("I", ROOM), Out(layout * ROOM))
    return [record[:2] for record in _records(count, fields, len(layout))]


def _through_structure(job: Job, name: str, head: str, values: tuple, layout: str) -> tuple:
    """For a call that takes a structure that ends in a pointer to the records."""
    job.eval(f"records = ctypes.create_string_buffer(struct.calcsize({layout * ROOM!r}))")
    request = Out(f"{head}P", *values, job.eval("ctypes.addressof(records)"))
    result, *answer = job.call(name, job.nvml_device(), request)
    return result, answer, job.eval(f"struct.unpack({layout * ROOM!r}, records)")


def details(job: Job, kind: str = "Compute") -> list[tuple]:
    request = (1 << 24 | 24, DETAIL_MODES[kind], ROOM)
    name = "nvmlDeviceGetRunningProcessDetailList"
    result, (_, _, count, _), fields = _through_structure(job, name, "III", request, "IQIIQ")
    assert result == 0
    return [record[:2] for record in _records(count, fields, 5)]


def private_entries(job: Job, kind: str = "Compute") -> list[tuple]:
    """The PID, bytes and name of each process, asked for as nvidia-smi asks."""
    table = job.ok("nvmlInternalGetExportTable", Out(), PRIVATE_TABLE)
    return job.eval(f"""
entry = ctypes.c_void_p.from_address({table} + 8 * {PRIVATE_ENTRIES[kind]}).value
count, records = ctypes.c_uint(500), ctypes.create_string_buffer(500 * 4128)
device = marshal({job.nvml_device()})
assert ctypes.CFUNCTYPE(ctypes.c_int)(entry)(device, ctypes.byref(count), records) == 0
found = list(struct.iter_unpack("IQ16x4096s", records))[: count.value]
[(pid, used, name.split(bytes(1))[0].decode()) for pid, used, name in found]""")


def sampled_pids(job: Job) -> list[int]:
    """The processes that have utilisation samples, on which both calls must agree."""
    arguments = (job.nvml_device(), Out("IQ4I" * ROOM), Out("I", ROOM), 0)
    result, *fields, count = job.call("nvmlDeviceGetProcessUtilization", *arguments)
    assert (result, count > 0) in ((0, True), (NOT_FOUND, False))
    pids = [record[0] for record in _records(count, fields, 6)]

    name = "nvmlDeviceGetProcessesUtilizationInfo"
    again, (_, count, *_), fields = _through_structure(
        job, name, "IIQ", (1 << 24 | 24, ROOM, 0), "Q7I4x"
    )
    assert (again, [record[1] for record in _records(count, fields, 8)]) == (result, pids)
    return pids


def accounted_pids(job: Job) -> list[int]:
    arguments = (job.nvml_device(), Out("I", ROOM), Out(f"{ROOM}I"))
    count, *pids = job.ok("nvmlDeviceGetAccountingPids", *arguments)
    return pids[:count]
