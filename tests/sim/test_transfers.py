"""Copies, fills, pinned memory, and what the simulator remembers of memory's contents."""

import random
import struct

import pytest
from support import GiB, KiB, MiB, Out

INVALID_VALUE, NOT_READY, ALREADY_REGISTERED, NOT_REGISTERED = 1, 600, 712, 713
FOREVER = 10**15
EQUAL = 1


@pytest.fixture
def job(machine):
    return machine().job().init()


def write(job, address, data):
    job.ok("cuMemcpyHtoD_v2", address, data, len(data))


def read(job, address, size):
    return job.ok("cuMemcpyDtoH_v2", Out(f"{size}s"), address, size)


def test_any_mix_of_copies_and_fills_reads_back_as_it_would_from_real_memory(job):
    size, choose = 256, random.Random(1)
    base, model = job.alloc(size), bytearray(size)
    for _ in range(300):
        length = 4 * choose.randint(1, 20)
        to, source = (4 * choose.randint(0, (size - length) // 4) for _ in range(2))
        kind = choose.choice(["host", "device", 8, 16, 32])
        if kind == "host":
            data = choose.randbytes(length)
            write(job, base + to, data)
        elif kind == "device":
            data = model[source : source + length]
            job.ok("cuMemcpyDtoD_v2", base + to, base + source, length)
        else:
            value, count = choose.choice([0, choose.getrandbits(kind)]), length // (kind // 8)
            data = value.to_bytes(kind // 8, "little") * count
            job.ok(f"cuMemsetD{kind}_v2", base + to, value, count)
        model[to : to + length] = data
        start = choose.randrange(size)
        assert read(job, base + start, size - start) == model[start:]


def test_a_fill_of_any_size_is_kept_and_a_large_copy_leaves_zeros(job):
    base = job.alloc(8 * GiB)
    job.ok("cuMemsetD8_v2", base, 7, 8 * GiB)
    job.eval(f"call('cuMemcpyHtoD_v2', {base}, b'x' * {2 * MiB}, {2 * MiB})")
    assert read(job, base + 2 * MiB - 1, 2) == b"\0\7"
    assert read(job, base + 8 * GiB - 1, 1) == b"\7"


@pytest.mark.parametrize(
    ("kernel", "left"), [("gpuslice_spin", b"kept"), ("sim_compute", bytes(4)), ("any", bytes(4))]
)
def test_a_kernel_that_might_have_written_leaves_zeros(job, kernel, left):
    base = job.alloc(4)
    write(job, base, b"kept")
    assert job.launch(job.kernel(kernel), 1000) == 0
    assert read(job, base, 4) == left


def test_a_rectangle_skips_what_lies_between_its_rows(job):
    base = job.alloc(12)
    write(job, base, b"abcdefghijkl")
    device = 2

    def end(x, y, pitch):
        return struct.pack("QQiQQQQ", x, y, device, 0, base, 0, pitch)

    job.ok("cuMemcpy2D_v2", end(0, 0, 2) + end(1, 1, 4) + struct.pack("QQ", 2, 2))
    assert read(job, base, 12) == b"abcdeabhicdl"


def test_memory_that_is_not_there_is_refused(job):
    base = job.alloc(100)
    assert job.status("cuMemsetD8_v2", base + 1, 0, 100) == INVALID_VALUE
    assert job.status("cuMemsetD32_v2", base + 2, 0, 1) == INVALID_VALUE
    assert job.status("cuMemcpyDtoH_v2", Out("101s"), base, 101) == INVALID_VALUE
    job.free(base)
    assert job.status("cuMemcpyHtoD_v2", base, b"x", 1) == INVALID_VALUE


def test_only_a_copy_to_pageable_memory_waits_for_the_stream(job):
    base, pinned = job.alloc(4), job.ok("cuMemHostAlloc", Out(), 4, 0)
    job.launch(job.kernel(), FOREVER)
    job.ok("cuMemcpyAsync", pinned, base, 4, 0)
    job.ok("cuMemcpyAsync", base, b"text", 4, 0)
    job.ok("cuMemcpy", base, base + 2, 2)
    job.start("cuMemcpyAsync", Out("4s"), base, 4, 0)
    assert not job.answered(0.3)


def test_a_stream_waits_for_a_value_and_what_follows_waits_with_it(job):
    flag, base = job.ok("cuMemHostAlloc", Out(), 4, 0), job.alloc(4)
    job.eval(f"flag = ctypes.c_uint32.from_address({flag}); flag.value = 0")
    stream = job.ok("cuStreamCreate", Out(), 1)
    job.ok("cuStreamWaitValue32_v2", stream, flag, 5, EQUAL)
    job.ok("cuMemcpyAsync", base, b"late", 4, stream)
    job.eval("flag.value = 6")
    assert read(job, base, 4) == bytes(4)
    assert job.status("cuStreamQuery", stream) == NOT_READY
    job.ok("cuStreamWriteValue32_v2", 0, flag, 5, 0)
    job.ok("cuStreamSynchronize", stream)
    assert read(job, base, 4) == b"late"


def test_a_captured_copy_is_made_at_each_launch_and_not_before(job):
    pinned, base = job.ok("cuMemHostAlloc", Out(), 3, 0), job.alloc(3)
    stream, kernel = job.ok("cuStreamCreate", Out(), 1), job.kernel("any")
    job.eval(f"ctypes.memmove({pinned}, b'old', 3)")
    job.ok("cuStreamBeginCapture_v2", stream, 0)
    job.launch(kernel, stream=stream)
    job.ok("cuMemcpyAsync", base, pinned, 3, stream)
    graph = job.ok("cuStreamEndCapture", stream, Out())
    executable = job.ok("cuGraphInstantiateWithFlags", Out(), graph, 0)
    assert read(job, base, 3) == bytes(3)
    for text in b"one", b"two":
        job.eval(f"ctypes.memmove({pinned}, {text}, 3)")
        job.ok("cuGraphLaunch", executable, stream)
        job.ok("cuStreamSynchronize", stream)
        assert read(job, base, 3) == text


def test_a_pointer_says_what_kind_of_memory_it_is_in(job):
    def memory_type(address):
        return job.eval(f"""
found = ctypes.c_int(-1)
places = (ctypes.c_void_p * 1)(ctypes.addressof(found))
call("cuPointerGetAttributes", 1, (ctypes.c_int * 1)(2), places, {address})[0], found.value
""")

    own = job.eval(f"own = ctypes.create_string_buffer({8 * KiB}); ctypes.addressof(own)")
    assert memory_type(job.alloc(KiB) + 1) == (0, 2)
    assert memory_type(job.ok("cuMemHostAlloc", Out(), KiB, 0) + 1) == (0, 1)
    assert memory_type(own) == (0, 0)
    assert job.status("cuPointerGetAttribute", Out("i"), 2, own) == INVALID_VALUE

    job.ok("cuMemHostRegister_v2", own + 4 * KiB, 4 * KiB, 0)
    assert memory_type(own + 5 * KiB) == (0, 1)
    assert job.status("cuMemHostRegister_v2", own, 5 * KiB, 0) == ALREADY_REGISTERED
    assert job.status("cuMemFreeHost", own + 4 * KiB) == INVALID_VALUE
    assert [job.status("cuMemHostUnregister", own + 4 * KiB) for _ in "12"] == [0, NOT_REGISTERED]
