"""Publishers get one line, rank 0's addresses and the job's secret, to ranks that know nothing of it.

None uses a barrier: rank 0 publishes and the others poll. So every wait can end, missing ranks can be named,
and the launcher's own barrier stays untouched for MPI_Init. A publisher that fails raises OSError.
"""

import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from rondel import settings
from rondel.bootstrap import placement, pmi
from rondel.errors import StartError
from rondel.net import wire
from rondel.system import lineage


class Publisher(Protocol):
    """Its `str` says where it looks."""

    def publish(self, line: str) -> None: ...
    def unpublish(self) -> None: ...
    def lookup(self) -> str | None: ...


def choose(place: placement.Placement, torch_store: Any) -> list[Publisher]:
    """The publishers that suit this job, the best first. Every rank gets the same."""
    job = "" if place.launcher == "spawn" else placement.job_name(place.launcher)
    key = "rondel-" + hashlib.sha256(f"{os.getuid()} {job}".encode()).hexdigest()[:24]
    if job and place.local_size == place.size:
        return [_UnixSocket(key)]
    if torch_store is not None or place.launcher in ("torchrun", "env"):
        return [_TorchStore(torch_store if torch_store is not None else _open_torch_store(place))]
    found: list[Publisher] = [_Files(key)] if job else []
    if place.launcher == "Open MPI":
        found.insert(0, _Pmix(key))
    elif place.launcher == "MPICH":
        found.insert(0, _Pmi(key))
    if not found:
        raise StartError(f"this {place.launcher} gives its job no name. Start it with `rondel run` instead.")
    return found


class _UnixSocket:
    """For a job on one host."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __str__(self) -> str:
        return "a Unix socket on this host"

    def publish(self, line: str) -> None:
        self._listener = wire.UnixListener(self._key, lambda channel: channel.send_last(line.encode()))

    def unpublish(self) -> None:
        self._listener.close()

    def lookup(self) -> str | None:
        with contextlib.suppress(ConnectionError), contextlib.closing(wire.dial_unix(self._key)) as channel:
            return (channel.receive(10) or b"").decode()
        return None


class _Files:
    """Where hosts share a disk. Sites share either the home or the working directory, so both get a copy."""

    def __init__(self, key: str) -> None:
        folders = dict.fromkeys([os.path.expanduser("~"), os.getcwd()])
        self._paths = [Path(folder, f".{key}") for folder in folders]

    def __str__(self) -> str:
        folders = " or ".join(str(path.parent) for path in self._paths)
        return f"a file in {folders} (hosts that share no such directory need `rondel run`)"

    def publish(self, line: str) -> None:
        self.unpublish()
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
            self.unpublish()
            raise errors[0]

    def unpublish(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):  # never written
                path.unlink()

    def lookup(self) -> str | None:
        for path in self._paths:
            with contextlib.suppress(OSError):  # not yet, or not on this host
                os.scandir(path.parent).close()  # or NFS remembers for a minute that there was no such file
                with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                    mine = os.fstat(file.fileno()).st_uid == os.getuid()
                    if mine and (line := file.read(4096)).endswith("\n"):
                        return line.strip()
        return None


class _TorchStore:
    """After a restart it may still hold the old rank 0's line. Ranks poll until the new one replaces it."""

    _KEY = "rondel/root_address"

    def __init__(self, store: Any) -> None:
        self._store = store

    def __str__(self) -> str:
        return "the store of torch.distributed"

    def publish(self, line: str) -> None:
        self._ask("set", self._KEY, line)

    def unpublish(self) -> None:
        self._ask("set", self._KEY, "")  # not deleted, or a `get` after a `check` could block
        del self._store  # if rondel started the TCPStore, this frees MASTER_PORT for the script

    def lookup(self) -> str | None:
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
    """Open MPI's name service, which pmix.py asks."""

    # The socket to which pmix.py has passed its connection to mpirun (see `_finalize` there). It stays open
    # until the next request. A bare descriptor, or Python would close it before mpi4py's MPI_Finalize.
    _held: int | None = None

    def __init__(self, key: str) -> None:
        self._key = key
        # In Open MPI 4, PMIx's shared-memory store serves only a rank's first connection, so MPI_Init would
        # fail after ours. The hash store has no such limit. If libpmix is loaded, MPI has chosen already.
        if not lineage.mapped_files("/libpmix.so"):
            os.environ.setdefault("PMIX_MCA_gds", "hash")
        # The library must match the launcher's, which is often installed outside the loader's path.
        paths = (path for pid in lineage.ancestors() for path in lineage.mapped_files("/libpmix.so", pid))
        self._library = next(filter(os.path.exists, paths), "libpmix.so.2")

    def __str__(self) -> str:
        return "mpirun's name service (PMIx)"

    def publish(self, line: str) -> None:
        self._run("publish", line)

    def unpublish(self) -> None:
        self._run("unpublish")

    def lookup(self) -> str | None:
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

    def publish(self, line: str) -> None:
        if (reply := pmi.ask(f"publish_name service={self._key} port={line}")).get("rc", "0") != "0":
            raise OSError(reply.get("msg", "refused"))

    def unpublish(self) -> None:
        pmi.ask(f"unpublish_name service={self._key}")

    def lookup(self) -> str | None:
        return pmi.ask(f"lookup_name service={self._key}").get("port")
