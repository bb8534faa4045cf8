"""Ways for rank 0 to get one line, its addresses and the job's secret, to ranks that know nothing of it.

No way has a barrier: rank 0 posts and the others poll. So every wait can end, the ranks that are missing can
be named, and the launcher's own barrier stays untouched for MPI_Init. A way that fails raises OSError.
"""

import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from rondel import settings
from rondel.bootstrap import placement, pmi
from rondel.errors import StartError
from rondel.net import wire


class Publisher(Protocol):
    """Its `str` says where it looks."""

    def post(self, line: str) -> None: ...
    def withdraw(self) -> None: ...
    def fetch(self) -> str | None: ...


def choose(place: placement.Placement, torch_store: Any) -> list[Publisher]:
    """The ways that suit this job, the best first. Every rank gets the same."""
    job = "" if place.launcher == "spawn" else placement.job_name(place.launcher)
    key = "rondel-" + hashlib.sha256(f"{os.getuid()} {job}".encode()).hexdigest()[:24]
    if job and place.local_size == place.size:
        return [_UnixSocket(key)]
    if torch_store is not None or place.launcher in ("torchrun", "env"):
        return [_TorchStore(torch_store if torch_store is not None else _open_torch_store(place))]
    ways: list[Publisher] = [_Files(key)] if job else []
    if place.launcher == "Open MPI":
        ways.insert(0, _Pmix(key))
    elif place.launcher == "MPICH":
        ways.insert(0, _Pmi(key))
    if not ways:
        raise StartError(f"this {place.launcher} gives its job no name. Start it with `rondel run` instead.")
    return ways


class _UnixSocket:
    """On one host. The kernel tells each end who the other is, and an abstract name leaves nothing behind."""

    def __init__(self, key: str) -> None:
        self._name = "\0" + key

    def __str__(self) -> str:
        return "a Unix socket on this host"

    def post(self, line: str) -> None:
        def serve(server: socket.socket) -> None:
            with contextlib.suppress(OSError):  # withdrawn
                while True:
                    with server.accept()[0] as client, contextlib.suppress(ConnectionError):
                        if wire.peer(client)[1] == os.getuid():
                            client.sendall(line.encode())

        self._server = socket.create_server(self._name, family=socket.AF_UNIX, backlog=4096)
        threading.Thread(target=serve, args=(self._server,), daemon=True).start()

    def withdraw(self) -> None:
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def fetch(self) -> str | None:
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(10)
            if client.connect_ex(self._name):
                return None
            if wire.peer(client)[1] != os.getuid():
                raise PermissionError("it belongs to another user")
            return client.recv(4096).decode()


class _Files:
    """Where hosts share a disk. Sites share either the home or the working directory, so both get a copy."""

    def __init__(self, key: str) -> None:
        folders = dict.fromkeys([os.path.expanduser("~"), os.getcwd()])
        self._paths = [Path(folder, f".{key}") for folder in folders]

    def __str__(self) -> str:
        folders = " or ".join(str(path.parent) for path in self._paths)
        return f"a file in {folders} (hosts that share no such directory need `rondel run`)"

    def post(self, line: str) -> None:
        self.withdraw()
        errors = []
        for path in self._paths:
            with contextlib.suppress(OSError):  # clear away those of jobs that were killed while starting
                for old in path.parent.glob(".rondel-" + "[0-9a-f]" * 24):
                    if old.lstat().st_mtime < time.time() - 86400:
                        old.unlink()
            try:
                with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    if os.fstat(file.fileno()).st_mode & 0o077:
                        raise PermissionError(f"{path.parent} cannot keep a file private")
                    file.write(line + "\n")
            except OSError as error:
                errors.append(error)
        if len(errors) == len(self._paths):
            self.withdraw()
            raise errors[0]

    def withdraw(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):  # never written
                path.unlink()

    def fetch(self) -> str | None:
        for path in self._paths:
            with contextlib.suppress(OSError):  # not yet, or not on this host
                os.scandir(path.parent).close()  # or NFS remembers for a minute that there was no such file
                with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                    mine = os.fstat(file.fileno()).st_uid == os.getuid()
                    if mine and (line := file.read(4096)).endswith("\n"):
                        return line.strip()
        return None


class _TorchStore:
    """A line left by an attempt before a restart leads nowhere, and is polled until rank 0 replaces it."""

    _KEY = "rondel/invitation"

    def __init__(self, store: Any) -> None:
        self._store = store

    def __str__(self) -> str:
        return "the store of torch.distributed"

    def post(self, line: str) -> None:
        self._ask("set", self._KEY, line)

    def withdraw(self) -> None:
        self._ask("set", self._KEY, "")  # not deleted, or a `get` after a `check` could block
        del self._store  # ends a server of ours now, before any rank can go on to use its port

    def fetch(self) -> str | None:
        if not self._ask("check", [self._KEY]):
            return None
        return self._ask("get", self._KEY).decode(errors="replace")

    def _ask(self, verb: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, verb)(*arguments)
        except RuntimeError as error:
            raise ConnectionError(str(error).partition("\n")[0]) from error


def _open_torch_store(place: placement.Placement) -> Any:
    from torch.distributed import TCPStore

    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if not address or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise StartError(
            "RANK and WORLD_SIZE are set, so set MASTER_ADDR and MASTER_PORT too, or unset them."
        )
    serve = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    limit = timedelta(seconds=settings.start_timeout())
    try:
        return TCPStore(address, int(port), None, serve, limit, wait_for_workers=False, multi_tenant=True)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise StartError(
            f"rank {place.rank} found no store at {address}:{port} (MASTER_ADDR): {cause}"
        ) from error


class _Pmix:
    """Open MPI's name service."""

    # Keeps open the connection that pmix.py has sent to it, until the next answer shows that the server has
    # caught up. A bare descriptor, or Python would close it ahead of mpi4py's MPI_Finalize.
    _held: int | None = None

    def __init__(self, key: str) -> None:
        self._key = key
        self._library = "libpmix.so.2"
        # In Open MPI 4, PMIx's shared-memory store serves a rank's first connection only, so MPI_Init would
        # fail after ours. The plain store has no such limit. An MPI that is running has made its choice.
        if "/libpmix.so" not in Path("/proc/self/maps").read_text(errors="replace"):
            os.environ.setdefault("PMIX_MCA_gds", "hash")
        for pid in placement.ancestors():  # the launcher's own copy, wherever it is installed
            with contextlib.suppress(OSError):  # another user's process
                words = Path(f"/proc/{pid}/maps").read_text(errors="replace").split()
                if paths := [word for word in words if "/libpmix.so" in word and os.path.exists(word)]:
                    self._library = paths[0]
                    break

    def __str__(self) -> str:
        return "mpirun's name service (PMIx)"

    def post(self, line: str) -> None:
        self._run("publish", line)

    def withdraw(self) -> None:
        self._run("unpublish")

    def fetch(self) -> str | None:
        return self._run("lookup")

    def _run(self, verb: str, line: str = "") -> str:
        program = Path(__file__).with_name("pmix.py")
        command = [sys.executable, "-IS", str(program), self._library, verb, self._key]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(line.encode())
            ours.shutdown(socket.SHUT_WR)
            try:
                done = subprocess.run(
                    command, stdin=theirs.fileno(), capture_output=True, text=True, timeout=60
                )
            except subprocess.TimeoutExpired:
                raise TimeoutError("it does not answer") from None
            if _Pmix._held is not None:
                os.close(_Pmix._held)
            _Pmix._held = ours.detach()
        if done.returncode:
            raise OSError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
        return done.stdout


class _Pmi:
    """Hydra's name service."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __str__(self) -> str:
        return "mpirun's name service (PMI)"

    def post(self, line: str) -> None:
        if (reply := pmi.ask(f"publish_name service={self._key} port={line}")).get("rc", "0") != "0":
            raise OSError(reply.get("msg", "refused"))

    def withdraw(self) -> None:
        pmi.ask(f"unpublish_name service={self._key}")

    def fetch(self) -> str | None:
        return pmi.ask(f"lookup_name service={self._key}").get("port")
