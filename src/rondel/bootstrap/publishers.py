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
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from rondel import settings
from rondel.bootstrap import placement, pmi
from rondel.errors import StartError
from rondel.net import wire
from rondel.system import lineage

_Unpublish = Callable[[], object]
_TORCH_KEY = "rondel/root_address"
# Open MPI 4 may bundle PMIx: in a plug-in, or in its own library if it was built without plug-ins.
_PMIX_LIBRARIES = "/libpmix.so", "/mca_pmix_pmix", "/libopen-pal.so"
# The socket to which pmix.py has passed its connection to mpirun (see `_finalize` there). It stays open
# until the next request. A bare descriptor, or Python would close it before mpi4py's MPI_Finalize.
_pmix_socket: list[int] = []


class Publisher(NamedTuple):
    where: str  # for messages
    publish: Callable[[str], _Unpublish]
    lookup: Callable[[], str | None]


def choose(place: placement.Placement, torch_store: Any) -> list[Publisher]:
    """The publishers that suit this job, the best first. Every rank gets the same; a single rank, none."""
    if place.size == 1:
        return []
    job = "" if place.launcher == "spawn" else placement.job_name(place.launcher)
    key = "rondel-" + hashlib.sha256(f"{os.getuid()} {job}".encode()).hexdigest()[:24]
    if job and place.local_size == place.size:
        return [_unix_socket(key)]
    if torch_store is not None or place.launcher in ("torchrun", "env"):
        return [_torch_store(torch_store if torch_store is not None else _open_torch_store(place))]
    name_service = {"Open MPI": _pmix, "MPICH": _pmi}.get(place.launcher)
    if not job and not name_service:
        raise StartError(f"this {place.launcher} gives its job no name. Start it with `rondel run` instead.")
    return [make(key) for make in (name_service, _files if job else None) if make]


def _unix_socket(key: str) -> Publisher:
    """For a job on one host."""

    def publish(line: str) -> _Unpublish:
        return wire.UnixListener(key, lambda channel: channel.send_last(line.encode())).close

    def lookup() -> str | None:
        with contextlib.suppress(ConnectionError), contextlib.closing(wire.dial_unix(key)) as channel:
            return (channel.receive(10) or b"").decode()
        return None

    return Publisher("a Unix socket on this host", publish, lookup)


def _files(key: str) -> Publisher:
    """Where hosts share a disk. Sites share either the home or the working directory, so both get a copy."""
    folders = dict.fromkeys([os.path.expanduser("~"), os.getcwd()])
    paths = [Path(folder, f".{key}") for folder in folders]

    def unpublish() -> None:
        for path in paths:
            with contextlib.suppress(OSError):  # never written
                path.unlink()

    def publish(line: str) -> _Unpublish:
        unpublish()
        errors = []
        for path in paths:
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
        if len(errors) == len(paths):
            unpublish()
            raise errors[0]
        return unpublish

    def lookup() -> str | None:
        for path in paths:
            with contextlib.suppress(OSError):  # not yet, or not on this host
                os.scandir(path.parent).close()  # or NFS remembers for a minute that there was no such file
                with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                    mine = os.fstat(file.fileno()).st_uid == os.getuid()
                    if mine and (line := file.read(4096)).endswith("\n"):
                        return line.strip()
        return None

    where = f"a file in {' or '.join(folders)} (hosts that share no such directory need `rondel run`)"
    return Publisher(where, publish, lookup)


def _torch_store(store: Any) -> Publisher:
    """After a restart it may still hold the old rank 0's line. Ranks poll until the new one replaces it."""

    def ask(verb: str, *arguments: Any) -> Any:
        try:
            return getattr(store, verb)(*arguments)
        except RuntimeError as error:
            raise ConnectionError(str(error).partition("\n")[0]) from error

    def unpublish() -> None:
        nonlocal store
        ask("set", _TORCH_KEY, "")  # not deleted, or a `get` after a `check` could block
        store = None  # if rondel started the TCPStore, this frees MASTER_PORT for the script

    def publish(line: str) -> _Unpublish:
        ask("set", _TORCH_KEY, line)
        return unpublish

    def lookup() -> str | None:
        return ask("get", _TORCH_KEY).decode(errors="replace") if ask("check", [_TORCH_KEY]) else None

    return Publisher("the store of torch.distributed", publish, lookup)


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
        where, cause = f"{address}:{port} (MASTER_ADDR)", str(error).partition("\n")[0]
        raise StartError(f"rank {place.rank} found no store at {where}: {cause}") from error


def _pmix(key: str) -> Publisher:
    """Open MPI's name service, which pmix.py asks."""
    # In Open MPI 4, PMIx's shared-memory store serves only a rank's first connection, so MPI_Init would
    # fail after ours. The hash store has no such limit. If libpmix is loaded, MPI has chosen already.
    if not any(map(lineage.mapped_files, _PMIX_LIBRARIES[:2])):
        os.environ.setdefault("PMIX_MCA_gds", "hash")
    # The library must match the launcher's, which is often installed outside the loader's path.
    ancestors = list(lineage.ancestors())
    paths = (
        path for name in _PMIX_LIBRARIES for pid in ancestors for path in lineage.mapped_files(name, pid)
    )
    library = next(filter(os.path.exists, paths), "libpmix.so.2")

    def ask(verb: str, line: str = "") -> str:
        command = [sys.executable, "-IS", str(Path(__file__).with_name("pmix.py")), library, verb, key]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.sendall(line.encode())
            ours.shutdown(socket.SHUT_WR)
            try:
                run = subprocess.run(command, stdin=theirs.fileno(), capture_output=True, timeout=60)
            except subprocess.TimeoutExpired:
                raise TimeoutError("it does not answer") from None
            if _pmix_socket:
                os.close(_pmix_socket.pop())
            _pmix_socket.append(ours.detach())
        if run.returncode:
            last_line = os.fsdecode(run.stderr).strip().rpartition("\n")[2]
            raise OSError(last_line or f"exit status {run.returncode}")
        return run.stdout.decode()

    def publish(line: str) -> _Unpublish:
        ask("publish", line)
        return lambda: ask("unpublish")

    return Publisher("mpirun's name service (PMIx)", publish, lambda: ask("lookup"))


def _pmi(key: str) -> Publisher:
    """Hydra's name service."""

    def publish(line: str) -> _Unpublish:
        if (reply := pmi.ask(f"publish_name service={key} port={line}")).get("rc", "0") != "0":
            raise OSError(reply.get("msg", "refused"))
        return lambda: pmi.ask(f"unpublish_name service={key}")

    def lookup() -> str | None:
        return pmi.ask(f"lookup_name service={key}").get("port")

    return Publisher("mpirun's name service (PMI)", publish, lookup)
