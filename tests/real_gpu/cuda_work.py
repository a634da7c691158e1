"""`cuda_work.py MIB FILE` keeps that much of a real card busy, until the file exists.

It uses the driver's own library, so it needs no CUDA toolkit.
"""

import ctypes
import os
import sys

cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if status := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with status {status}")


size, stop_file = ctypes.c_size_t(int(sys.argv[1]) * 2**20), sys.argv[2]
device, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
call("cuInit", 0)
call("cuDeviceGet", ctypes.byref(device), 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", ctypes.byref(memory), size)
print(f"pid={os.getpid()} computes", flush=True)
while not os.path.exists(stop_file):
    call("cuMemsetD8_v2", memory, 1, size)
    call("cuCtxSynchronize")
