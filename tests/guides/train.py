"""The sweep guide's trial. It holds 64 MiB for each item of its batch."""

import ctypes
import sys


def train(batch):
    cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    cuda.cuCtxSetCurrent(context)
    if cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(batch << 26)):
        raise RuntimeError("CUDA is out of memory")
    cuda.cuMemFree_v2(memory)
    return 1 / batch


if __name__ == "__main__":
    print(train(int(sys.argv[2])))
