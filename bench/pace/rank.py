"""One of two ranks that launch as DistributedDataParallel does, with no framework.

    rank.py FLAGS_FILE SECONDS real|simulated RANK DEVICE

A step is 400 kernels of 200 us, four all-reduces on a second stream, and a wait for those. The
ranks take turns to start it late, as behind a data loader. An all-reduce spins until
the other rank's has started. The simulator has one; on a real GPU they meet in FLAGS_FILE's page.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Any

KERNELS, KERNEL_NS, BUCKETS, LATE = 400, 200_000, 4, 0.040
PTX = b"""
.version 6.3
.target sm_52
.address_size 64

// As gpuslice-load's: time in which another context had the GPU does not count.
.visible .entry gpuslice_spin(.param .u64 nanoseconds)
{
  .reg .s64 %left, %before, %after, %gap;
  .reg .pred %running, %more;
  ld.param.u64 %left, [nanoseconds];
  mov.u64 %before, %globaltimer;
again:
  mov.u64 %after, %globaltimer;
  sub.s64 %gap, %after, %before;
  mov.u64 %before, %after;
  setp.lt.u64 %running, %gap, 100000;
  @%running sub.s64 %left, %left, %gap;
  setp.gt.s64 %more, %left, 0;
  @%more bra again;
  ret;
}

// Gives up after 5 s, so that a rank that has died leaves no kernel spinning.
.visible .entry meet(.param .u64 mine, .param .u64 theirs, .param .u64 number)
{
  .reg .u64 %own, %other, %wanted, %seen, %now, %end;
  .reg .pred %behind, %waits;
  ld.param.u64 %own, [mine];
  ld.param.u64 %other, [theirs];
  ld.param.u64 %wanted, [number];
  st.volatile.u64 [%own], %wanted;
  membar.sys;
  mov.u64 %end, %globaltimer;
  add.u64 %end, %end, 5000000000;
again:
  ld.volatile.u64 %seen, [%other];
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %behind, %seen, %wanted;
  setp.lt.and.u64 %waits, %now, %end, %behind;
  @%waits bra again;
  ret;
}
"""
NON_BLOCKING, UNTIMED, DEVICE_MAP = 1, 2, 2


class Rank:
    def __init__(self, flags: mmap.mmap, is_simulated: bool, rank: int, device: int) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._rank, self._meetings = rank, 0
        self.call("cuInit", 0)
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", device))
        module = self.make("cuModuleLoadData", b"binary" if is_simulated else PTX)
        self._spin = self.make("cuModuleGetFunction", module, b"gpuslice_spin")
        self._meet = self.make(
            "cuModuleGetFunction", module, b"sim_meet" if is_simulated else b"meet"
        )
        self._side = self.make("cuStreamCreate", NON_BLOCKING)
        self._event = self.make("cuEventCreate", UNTIMED)
        self._page = 0
        if not is_simulated:
            host = c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(flags)))
            self.call("cuMemHostRegister_v2", host, c_size_t(len(flags)), DEVICE_MAP)
            self._page = self.make("cuMemHostGetDevicePointer_v2", host, 0).value or 0
        self._length = parameters(KERNEL_NS)

    def call(self, name: str, *arguments: Any) -> None:
        if result := getattr(self._cuda, name)(*arguments):
            sys.exit(f"rank.py: {name} returned {result}")

    def make(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle

    def launch(self, kernel: c_void_p, stream: c_void_p | None, values: Any) -> None:
        self.call(
            "cuLaunchKernel",
            kernel,
            512 if stream is None else 1,
            1,
            1,
            32,
            1,
            1,
            0,
            stream,
            values,
            None,
        )

    def follow(self, leader: c_void_p | None, follower: c_void_p | None) -> None:
        self.call("cuEventRecord", self._event, leader)
        self.call("cuStreamWaitEvent", follower, self._event, 0)

    def all_reduce(self) -> None:
        self._meetings += 1
        own, other = (self._page + 128 * rank for rank in (self._rank, 1 - self._rank))
        self.follow(None, self._side)
        values = parameters(own, other, self._meetings) if self._page else parameters(0, 2)
        self.launch(self._meet, self._side, values)

    def step(self) -> None:
        gap = KERNELS * 2 // 3 // BUCKETS
        for left in reversed(range(KERNELS)):
            self.launch(self._spin, None, self._length)
            if left % gap == 0 and left // gap < BUCKETS:
                self.all_reduce()
        self.follow(self._side, None)
        for _ in range(10):  # the optimiser
            self.launch(self._spin, None, self._length)
        self.call("cuCtxSynchronize")


def parameters(*numbers: int) -> Any:
    return (ctypes.POINTER(c_uint64) * len(numbers))(
        *(ctypes.pointer(c_uint64(n)) for n in numbers)
    )


def main() -> None:
    path, seconds, kind, number, device = sys.argv[1:]
    with open(path, "r+b") as file:
        flags = mmap.mmap(file.fileno(), 0)
    rank = Rank(flags, kind == "simulated", int(number), int(device))
    ready, last_step = 1024, 2048  # in `flags`
    flags[ready + int(number)] = 1
    deadline = time.monotonic() + 30
    while flags[ready : ready + 2] != b"\1\1":
        if time.monotonic() > deadline:
            sys.exit("rank.py: the other rank did not start")
        time.sleep(0.001)

    # Rank 0 names the last step before it runs it, and so before rank 1 can finish it.
    end = time.monotonic() + float(seconds)
    for step in range(1, 256):
        began = time.monotonic()
        if number == "0" and began > end:
            flags[last_step] = step
        if step % 2 == int(number):
            time.sleep(LATE)
        rank.step()
        print(f"step {began:.6f} {time.monotonic():.6f}")
        if flags[last_step] == step:
            break


if __name__ == "__main__":
    main()
