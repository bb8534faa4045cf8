"""A program that asks Open MPI's name service: `LIBRARY publish|unpublish|lookup KEY`, the value on a pipe.

It is a process of its own, so that the rank never loads libpmix: a later MPI_Init brings its own copy, and a
library that does not suit the launcher may crash or block.
"""

import contextlib
import ctypes
import os
import socket
import sys
import threading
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


def _delay_hang_up() -> None:
    """Hold back the answer to PMIx_Finalize, on which the library hangs up at once.

    The server notes a goodbye only after it has answered. If the hang-up comes first, it counts this rank as
    dead and leaves it out of later barriers, so that MPI_Init or MPI_Finalize waits for ever.
    """

    def release(sock: socket.socket) -> None:
        while True:
            with contextlib.suppress(BlockingIOError):
                sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                break
            time.sleep(0.01)
        time.sleep(0.2)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                sock = socket.socket(fileno=os.dup(int(name)))
                if sock.family != socket.AF_UNIX:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 4096)
                    threading.Thread(target=release, args=(sock,), daemon=True).start()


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
        _delay_hang_up()
        pmix.PMIx_Finalize(*nothing)  # or mpirun fails the job
    return None


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], sys.argv[2], sys.argv[3].encode()))
