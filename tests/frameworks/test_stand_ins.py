"""The stand-ins keep the rules of NVIDIA's libraries that frameworks, and so our tests, rely on."""

import pytest
from support import ROOT, MiB, Out

# The puppet calls the driver. With this, it calls whichever stand-in has the name.
USE_STAND_INS = """
import glob
stand_ins = [ctypes.CDLL(path) for path in glob.glob(f"{sys.prefix}/stand-ins/*")]
library = lambda name: next(each for each in stand_ins if hasattr(each, name))

class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_char * 128)]

def join(unique_id, rank):
    return call("ncclCommInitRank", {"layout": "Q"}, 2, UniqueId.from_buffer_copy(unique_id), rank)
"""
OUT_OF_MEMORY, INSUFFICIENT_DRIVER, NOT_READY = 2, 35, 600
FLOAT = 7


@pytest.fixture
def program(python):
    def start(box, *prefix, **how):
        job = box.job(*prefix, python=[python], **how)
        job.eval(USE_STAND_INS)
        return job

    return start


def test_the_runtime_makes_a_context_only_when_it_needs_one(machine, program):
    m = machine(gpus="2x16GiB")
    job = program(m)
    assert job.ok("cudaGetDeviceCount", Out("i")) == 2
    assert job.ok("cudaGetDevice", Out("i")) == 0
    assert m.held(0) == 0
    job.ok("cudaSetDevice", 1)
    assert job.ok("cudaGetDevice", Out("i")) == 1
    assert (m.held(0), m.held(1)) == (0, 300 * MiB)


def test_the_last_error_is_kept_until_it_is_read_and_is_never_not_ready(machine, program):
    job = program(machine(), env={"STAND_IN_TFLOPS": 1e-9})
    assert job.status("cudaMalloc", Out(), 1 << 40) == OUT_OF_MEMORY
    handle = job.ok("cublasCreate_v2", Out())
    job.ok("cublasSdot_v2", handle, 1 << 30, None, 1, None, 1, None)
    assert job.status("cudaStreamQuery", 0) == NOT_READY
    calls = "cudaPeekAtLastError", "cudaGetLastError", "cudaGetLastError"
    assert [job.status(name) for name in calls] == [OUT_OF_MEMORY, OUT_OF_MEMORY, 0]


def test_the_runtime_refuses_an_older_driver(machine, program):
    job = program(machine(driver_version=12090))
    assert job.call("cudaGetDeviceCount", Out("i", 7)) == (INSUFFICIENT_DRIVER, 0)


def test_a_product_takes_as_long_as_its_arithmetic(machine, program):
    m = machine()
    job = program(m, env={"STAND_IN_TFLOPS": 2})
    job.ok("cudaSetDevice", 0)
    handle = job.ok("cublasCreate_v2", Out())
    job.ok("cublasSgemm_v2", handle, 0, 0, 1000, 1000, 1000, *[0] * 8)
    job.ok("cudaDeviceSynchronize")
    (process,) = m.inspect()["processes"]
    assert process["gpus"][0]["gpu_time_ns"] == 1_003_000


def test_a_call_that_is_not_written_names_itself_and_fails(machine, python):
    source = "import ctypes; print(ctypes.CDLL('libcufft.so.12').cufftCreate(None))"
    done = machine().run(python, "-c", source, check=True)
    assert (done.stdout, done.stderr) == ("16\n", "stand-in: cufftCreate is not implemented\n")


def communicators(jobs, devices):
    unique_id = jobs[0].ok("ncclGetUniqueId", Out("128s"))
    for rank, (job, device) in enumerate(zip(jobs, devices)):
        job.ok("cudaSetDevice", device)
        job.send(f"join({unique_id!r}, {rank})")
    return [job.receive() for job in jobs]


def test_a_collective_waits_for_every_rank(machine, program):
    m = machine(gpus="2x16GiB")
    jobs = [program(m), program(m)]
    for job, (result, communicator) in zip(jobs, communicators(jobs, [0, 1])):
        assert result == 0
        buffer = job.ok("cudaMalloc", Out(), 4)
        job.ok("ncclAllReduce", buffer, buffer, 1, FLOAT, 0, communicator, 0)
        job.start("cudaDeviceSynchronize")
        assert job is jobs[1] or not job.answered(0.3)
    assert [job.receive() for job in jobs] == [(0,), (0,)]


def test_nccl_refuses_two_ranks_on_one_gpu(machine, program):
    m = machine()
    invalid_usage = 5
    assert communicators([program(m), program(m)], [0, 0]) == [(invalid_usage, 0)] * 2


def test_training_loads_no_library_of_nvidias_even_if_one_is_installed(machine, python):
    job = machine(capability=90).job(python=[python]).load(ROOT / "tests/gpu/programs/pytorch.py")
    files = job.eval("train(1); {line.split()[-1] for line in open('/proc/self/maps')}")
    names = ("/libcublas", "/libcudart", "/libcudnn", "/libnccl", "/libnvrtc", "/libnvJit")
    found = {file.rpartition("/")[0] for file in files if any(name in file for name in names)}
    assert found == {str(python.parents[1] / "stand-ins")}
