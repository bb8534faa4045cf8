"""What a test can read and set of the stubs, when it runs under run.py. See README.md."""

import ctypes
import os

_FIELDS = "launches", "waits", "contexts", "hung", "broken", "idle"


class Device(ctypes.Structure):
    """`contexts` has a bit for each GPU that this process has used."""

    _fields_ = [(name, ctypes.c_int64) for name in _FIELDS]


device = Device.in_dll(ctypes.CDLL(path), "stub") if (path := os.environ.get("CUDA_STUBS")) else None
