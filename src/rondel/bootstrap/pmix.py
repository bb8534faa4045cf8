"""A program that asks Open MPI's name service: `LIBRARY publish|unpublish|lookup KEY`.

The value comes on stdin, which is a Unix socket, or goes to stdout. It is a process of its own, so that the
rank never loads libpmix: a later MPI_Init brings its own copy, and two copies in one process may crash.
"""

import contextlib
import ctypes
import os
import socket
import sys
import threading
import time
from ctypes import c_char, c_char_p, c_size_t, c_uint16, c_uint32
from types import SimpleNamespace

_STRING = 3
_NO_INFO = (None, c_size_t(0))  # an empty list of directives


# These layouts are fixed by the PMIx standard's ABI.
class _Value(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("string", c_char_p), ("rest_of_union", c_char * 16))


class _Process(ctypes.Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


class _Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", _Value))


class _Published(ctypes.Structure):
    _fields_ = (("process", _Process), ("key", c_char * 512), ("value", _Value))


def _connections() -> list[socket.socket]:
    """Copies of libpmix's TCP connections to mpirun. It has no call that gives them."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own descriptor
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                found.append(socket.socket(fileno=os.dup(int(name))))
    return [sock for sock in found if sock.family != socket.AF_UNIX]


def _load(library: str) -> SimpleNamespace:
    """PMIx's functions, which have a prefix in the copies that some releases of Open MPI bundle."""
    loaded = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    prefix = "" if hasattr(loaded, "PMIx_Init") else "OPAL_MCA_PMIX3X_"
    names = [f"PMIx_{verb}" for verb in ("Init", "Lookup", "Publish", "Unpublish", "Finalize")]
    return SimpleNamespace(**{name: getattr(loaded, prefix + name) for name in names})


def _finalize(pmix: SimpleNamespace) -> None:
    """Call PMIx_Finalize, without which mpirun fails the job, but keep the connection open.

    This avoids a race in mpirun's PMIx server, which acknowledges a finalize before it records it. If the
    connection closes in between, the server counts the rank as dead and leaves it out of later fences, so
    MPI_Init or MPI_Finalize hangs. libpmix closes on the acknowledgement, and has no option against that.
    So the socket is passed to the rank, and this process reads the acknowledgement in the library's place.
    """
    connections = _connections()
    for sock in connections:  # the acknowledgement is now too short to wake the library
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 4096)
    socket.send_fds(socket.socket(fileno=os.dup(0)), [b"."], [sock.fileno() for sock in connections])
    finalizing = threading.Thread(target=pmix.PMIx_Finalize, args=_NO_INFO, name="rondel-pmix", daemon=True)
    finalizing.start()
    while finalizing.is_alive():
        for sock in connections:
            with contextlib.suppress(BlockingIOError):
                sock.recv(4096, socket.MSG_DONTWAIT)
                return
        finalizing.join(0.002)


def _main(library: str, verb: str, key: bytes) -> str | None:
    try:
        pmix = _load(library)
    except (OSError, AttributeError) as error:
        return str(error)
    one = c_size_t(1)
    if status := pmix.PMIx_Init(ctypes.byref(_Process()), *_NO_INFO):
        return f"PMIx_Init gave {status}"
    try:
        if verb == "lookup":
            for _ in range(40):
                found = _Published(key=key)
                if not pmix.PMIx_Lookup(ctypes.byref(found), one, *_NO_INFO) and found.value.type == _STRING:
                    sys.stdout.buffer.write(found.value.string)
                    break
                time.sleep(0.05)
        elif verb == "unpublish":
            pmix.PMIx_Unpublish((c_char_p * 2)(key, None), *_NO_INFO)
        else:
            info = _Info(key, 0, _Value(_STRING, sys.stdin.buffer.read()))
            if status := pmix.PMIx_Publish(ctypes.byref(info), one):
                return f"PMIx_Publish gave {status}"
    finally:
        _finalize(pmix)
    return None


if __name__ == "__main__":
    if problem := _main(sys.argv[1], sys.argv[2], sys.argv[3].encode()):
        print(problem, file=sys.stderr)
    sys.stdout.flush()
    os._exit(bool(problem))  # the library's own clean-up would close the connection
