"""Prints the UUIDs that CUDA sees, in its order. It starts CUDA, so it runs only as a throwaway script.

With the argument "context", it fails unless it can make a context on each.
"""

import ctypes
import json
import sys
import uuid

NO_DEVICE, INVALID_DEVICE = 100, 101  # the second is what a repeated mask entry gives


def visible(*, context: bool) -> list[str]:
    cuda = ctypes.CDLL("libcuda.so.1")

    def check(code: int) -> None:
        if code:
            text = ctypes.c_char_p(b"unknown error")
            cuda.cuGetErrorString(code, ctypes.byref(text))
            sys.exit(f"CUDA error {code}: {(text.value or b'').decode()}")

    if (code := cuda.cuInit(0)) in (NO_DEVICE, INVALID_DEVICE):
        return []
    check(code)
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    found = []
    for ordinal in range(count.value):
        check(cuda.cuDeviceGet(ctypes.byref(device), ordinal))
        check(cuda.cuDeviceGetUuid(raw, device))  # For a MIG instance, this is the whole card's UUID.
        if context:
            check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device))
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found


if __name__ == "__main__":
    print(json.dumps({"uuids": visible(context="context" in sys.argv)}))
