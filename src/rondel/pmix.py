"""A program that asks Open MPI's name service: `LIBRARY publish|unpublish|lookup KEY`, the value on a pipe.

It is a process of its own, so that the rank never loads libpmix: a later MPI_Init brings its own copy, and a
library that does not suit the launcher may crash or block.
"""

import ctypes
import sys
import time
from ctypes import c_char, c_char_p, c_size_t, c_uint16, c_uint32

_STRING = 3


# These layouts are fixed by the PMIx standard's ABI.
class _Value(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("string", c_char_p), ("rest_of_union", c_char * 16))


class _Process(ctypes.Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


class _Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", _Value))


class _Published(ctypes.Structure):
    _fields_ = (("process", _Process), ("key", c_char * 512), ("value", _Value))


def _main(library: str, verb: str, key: bytes) -> str | None:
    try:
        pmix = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    except OSError as error:
        return str(error)
    one, nothing = c_size_t(1), (None, c_size_t(0))
    if status := pmix.PMIx_Init(ctypes.byref(_Process()), *nothing):
        return f"PMIx_Init gave {status}"
    try:
        if verb == "lookup":
            for _ in range(40):
                found = _Published(key=key)
                if not pmix.PMIx_Lookup(ctypes.byref(found), one, *nothing) and found.value.type == _STRING:
                    sys.stdout.buffer.write(found.value.string)
                    break
                time.sleep(0.05)
        elif verb == "unpublish":
            pmix.PMIx_Unpublish((c_char_p * 2)(key, None), *nothing)
        else:
            info = _Info(key, 0, _Value(_STRING, sys.stdin.buffer.read()))
            if status := pmix.PMIx_Publish(ctypes.byref(info), one):
                return f"PMIx_Publish gave {status}"
    finally:
        pmix.PMIx_Finalize(*nothing)  # or mpirun fails the job
    return None


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], sys.argv[2], sys.argv[3].encode()))
