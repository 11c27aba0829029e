"""What a job asks of NVML, and the driver calls that are too quick to time from outside it."""

import ctypes as c
import functools
import statistics
import time

Handle = c.c_void_p
UNTIMED = 2
NOT_READY = 600


class Library:
    """Its functions raise unless they succeed; those of `raw` do not look."""

    def __init__(self, soname):
        self._soname = soname

    @functools.cached_property
    def raw(self):
        return c.CDLL(self._soname)

    def __getattr__(self, name):
        def checked(*arguments):
            if result := getattr(self.raw, name)(*arguments):
                raise RuntimeError(f"{name} returned {result}")

        return checked


cuda, nvml = Library("libcuda.so.1"), Library("libnvidia-ml.so.1")


def made(create, *arguments):
    handle = Handle()
    create(c.byref(handle), *arguments)
    return handle


# NVML.


class Memory(c.Structure):
    _fields_ = (
        ("version", c.c_uint),
        *((name, c.c_uint64) for name in ("total", "reserved", "free", "used")),
    )

    def __init__(self):
        super().__init__(c.sizeof(Memory) | 2 << 24)


class Listed(c.Structure):
    _fields_ = (("pid", c.c_uint), ("bytes", c.c_uint64))


@functools.cache
def device(uuid):
    nvml.nvmlInit_v2()
    handle = Handle()
    nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), c.byref(handle))
    return handle


def memory(uuid):
    figures = Memory()
    nvml.nvmlDeviceGetMemoryInfo_v2(device(uuid), c.byref(figures))
    return {name: getattr(figures, name) for name in ("total", "reserved", "free", "used")}


def processes(uuid, kind):
    """Pairs of PID and bytes, which are None if NVML does not know. A PID can come twice."""
    records, count = (Listed * 1024)(), c.c_uint(1024)
    getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses")(device(uuid), c.byref(count), records)
    return [(p.pid, p.bytes if p.bytes < 2**63 else None) for p in records[: count.value]]


def describe(uuid):
    def ask(name, value, *arguments):
        call = getattr(nvml.raw, name, None)
        return value.value if call and call(*arguments) == 0 else None

    gpu, text, number = device(uuid), c.create_string_buffer(96), c.c_int()
    return {
        "name": ask("nvmlDeviceGetName", text, gpu, text, 96).decode(),
        "driver": ask("nvmlSystemGetDriverVersion", text, text, 96).decode(),
        "persistence": ask("nvmlDeviceGetPersistenceMode", number, gpu, c.byref(number)),
        "compute_mode": ask("nvmlDeviceGetComputeMode", number, gpu, c.byref(number)),
    }


def watch_exit(uuid, pid, below):
    """The monotonic clock when a process left NVML's list, and when the total fell `below`."""
    unlisted = returned = None
    deadline = time.monotonic() + 15
    while not (unlisted and returned) and time.monotonic() < deadline:
        if not unlisted and pid not in dict(processes(uuid, "Compute")):
            unlisted = time.monotonic()
        if not returned and memory(uuid)["used"] < below:
            returned = time.monotonic()
    return unlisted, returned


# Kernels.


class Kernel:
    """One warp, on a stream of its own. Its one parameter is 64 bits wide."""

    def __init__(self, ptx, name):
        self.module = made(cuda.cuModuleLoadData, ptx.encode())
        function = made(cuda.cuModuleGetFunction, self.module, name.encode())
        self.stream = made(cuda.cuStreamCreate, 1)
        self._value = c.c_uint64()
        parameters = (Handle * 1)(c.addressof(self._value))
        self.arguments = (function, 1, 1, 1, 32, 1, 1, 0, self.stream, parameters, None)

    def launch(self, value):
        self._value.value = value
        cuda.cuLaunchKernel(*self.arguments)

    def wait(self):
        cuda.cuStreamSynchronize(self.stream)

    def graph(self, launches):
        cuda.cuStreamBeginCapture_v2(self.stream, 0)
        for _ in range(launches):
            self.launch(0)
        graph = Handle()
        cuda.cuStreamEndCapture(self.stream, c.byref(graph))
        return made(cuda.cuGraphInstantiateWithFlags, graph, c.c_uint64(0))


def elapsed_ns(begin, end):
    milliseconds = c.c_float()
    cuda.cuEventElapsedTime(c.byref(milliseconds), begin, end)
    return round(milliseconds.value * 1e6)


def cost_ns(function, *arguments, calls=200, after=lambda: None):
    """The median of nine rounds, less what Python takes to make a call with these arguments."""

    def once(function):
        began = time.perf_counter_ns()
        for _ in range(calls):
            function(*arguments)
        spent = time.perf_counter_ns() - began
        after()
        return spent / calls

    nothing = c.CDLL(None).labs
    return round(statistics.median(once(function) - once(nothing) for _ in range(9)))


def call_costs(spin, uuid):
    """Nanoseconds on the host. A round of launches is too short to fill the driver's queue."""
    cu, ml, gpu = cuda.raw, nvml.raw, device(uuid)
    begin, end, untimed = (made(cuda.cuEventCreate, flags) for flags in (0, 0, UNTIMED))
    out, other, records = c.byref(c.c_uint64()), c.byref(c.c_uint64()), (Listed * 1024)()
    graph = spin.graph(10)
    spin.launch(0)

    def queued(function, *arguments):
        return cost_ns(function, *arguments, after=spin.wait)

    def record_and_poll(event):
        cu.cuEventRecord(event, spin.stream)
        while cu.cuEventQuery(event) == NOT_READY:
            pass

    def list_processes():
        ml.nvmlDeviceGetComputeRunningProcesses(gpu, c.byref(c.c_uint(1024)), records)

    size = c.c_size_t(2 << 20)
    return {
        "launch": queued(cu.cuLaunchKernel, *spin.arguments),
        "launch_graph_of_10": queued(cu.cuGraphLaunch, graph, spin.stream),
        "record_timed": queued(cu.cuEventRecord, begin, spin.stream),
        "record_untimed": queued(cu.cuEventRecord, untimed, spin.stream),
        "record_timed_and_poll": cost_ns(record_and_poll, end),
        "record_untimed_and_poll": cost_ns(record_and_poll, untimed),
        "query": cost_ns(cu.cuEventQuery, end),
        "elapsed_time": cost_ns(cu.cuEventElapsedTime, out, begin, end),
        "create_event": cost_ns(cu.cuEventCreate, out, 0),
        "is_capturing": cost_ns(cu.cuStreamIsCapturing, spin.stream, out),
        "launch_and_wait": cost_ns(lambda: (cu.cuLaunchKernel(*spin.arguments), spin.wait())),
        "allocate_and_free": cost_ns(
            lambda: cuda.cuMemFree_v2(made(cuda.cuMemAlloc_v2, size)), calls=20
        ),
        "cuda_memory_info": cost_ns(cu.cuMemGetInfo_v2, out, other, calls=20),
        "nvml_memory_info": cost_ns(memory, uuid, calls=20),
        "nvml_process_list": cost_ns(list_processes, calls=5),
        "nvml_handle_by_uuid": cost_ns(ml.nvmlDeviceGetHandleByUUID, uuid.encode(), out, calls=5),
        "nvml_utilisation": cost_ns(ml.nvmlDeviceGetUtilizationRates, gpu, out, calls=5),
    }


def queued_kernel_ns(spin, length, event_flags):
    """The GPU's time for a kernel and the events after it, all queued behind a long kernel."""
    count = 200
    begin, end, *events = (made(cuda.cuEventCreate, flags) for flags in (0, 0, *event_flags))

    def once():
        spin.launch(20_000_000)
        cuda.cuEventRecord(begin, spin.stream)
        for _ in range(count):
            spin.launch(length)
            for event in events:
                cuda.cuEventRecord(event, spin.stream)
        cuda.cuEventRecord(end, spin.stream)
        spin.wait()
        return elapsed_ns(begin, end) / count

    return round(statistics.median(once() for _ in range(5)))


def bracketed_kernel_ns(spin, length):
    """The time between two events around one launch into an idle stream."""
    begin, end = made(cuda.cuEventCreate, 0), made(cuda.cuEventCreate, 0)
    spin.launch(length)

    def once():
        cuda.raw.cuEventRecord(begin, spin.stream)
        cuda.raw.cuLaunchKernel(*spin.arguments)
        cuda.raw.cuEventRecord(end, spin.stream)
        spin.wait()
        return elapsed_ns(begin, end)

    return round(statistics.median(once() for _ in range(50)))


def absences(gaps):
    """Runs gaps.ptx: the GPU's clock each time that the kernel lost the GPU, and got it back."""
    most = 64
    address = made(cuda.cuMemHostAlloc, c.c_size_t(16 * most), 2)
    times = (c.c_uint64 * (2 * most)).from_address(address.value)
    c.memset(times, 0, c.sizeof(times))
    gaps.launch(address.value)
    gaps.wait()
    return [pair for pair in zip(times[::2], times[1::2]) if pair[0]]
