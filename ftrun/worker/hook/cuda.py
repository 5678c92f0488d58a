"""The little that the hook asks of CUDA itself. None of it starts the driver or makes a context."""

from __future__ import annotations

import ctypes
import os
import sys

_RELAXED = 2  # a mode of stream capture


def devices_with_context() -> list[int]:
    torch_cuda = sys.modules.get("torch.cuda")
    if getattr(sys.modules.get("torch.version"), "hip", None):  # ROCm has no contexts to ask about
        return [0] if getattr(torch_cuda, "_initialized", False) else []
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return []
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:  # it has not been started
        return []
    return [
        device
        for device in range(count.value)
        if driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) == 0 and active.value
    ]


def has_context() -> bool:
    if devices_with_context():
        return True
    try:
        driver, context = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY), ctypes.c_void_p()
    except OSError:
        return False
    return driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and bool(context.value)  # one that is not torch's


def allow_event_queries() -> bool:
    """For this thread. Otherwise a query would ruin a graph capture, or make a context on GPU 0."""
    runtime, mode = ctypes.CDLL(None), ctypes.c_int(_RELAXED)
    if hasattr(runtime, "hipThreadExchangeStreamCaptureMode"):
        return bool(runtime.hipThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0)
    devices = devices_with_context()
    if not devices or not hasattr(runtime, "cudaThreadExchangeStreamCaptureMode"):
        return False
    # GPU 0 comes first, and is the one that scripts touch by accident.
    return not (runtime.cudaSetDevice(devices[-1]) or runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode)))
