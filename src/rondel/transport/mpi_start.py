"""Decides with all ranks whether MPI can be used, and starts it.

MPI_Init cannot be undone or interrupted, and with a library that does not match the launcher it aborts or
hangs. So it is called only once every rank has checked its library.
"""

import contextlib
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rondel import settings
from rondel.bootstrap import placement
from rondel.bootstrap.rendezvous import JobInfo
from rondel.system import lineage, network
from rondel.transport import mpi, mpi_exit, polling

_TRIAL_SECONDS = 15
# Run in a subprocess: importing mpi4py without MPI_Init would break the script's own later use of it.
_PROBE = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
)
_RDMA_DEVICES = ("/dev/infiniband/uverbs", "/dev/hfi1", "/dev/cxi")


class World(NamedTuple):
    comm: Any  # numbered as the job's ranks are
    rdma: bool


def start(info: JobInfo) -> tuple[World | None, list[str | None]]:
    """Collective. Returns MPI if every rank can use it, and for each rank the reason why not."""
    if any(obstacles := info.exchange("mpi/checked", _obstacle(info))):
        return None, obstacles
    with _time_limit("MPI_Init"):
        MPI = _initialize(info)
    world, obstacle = MPI.COMM_WORLD, None
    if world.size < info.size:
        obstacle = f"its MPI sees {world.size} of the {info.size} ranks, so it does not suit the launcher"
    elif MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        obstacle = "its MPI was started without MPI_THREAD_MULTIPLE"
    replies = info.exchange("mpi/started", [world.rank - info.rank, obstacle])  # mostly equal on all ranks
    mpi_ranks = [rank + offset for rank, (offset, _) in enumerate(replies)]
    obstacles = [text for _, text in replies]
    if any(obstacles):
        return None, obstacles
    obstacle = _test_ring(world, mpi_ranks, info)
    rdma, obstacles = map(list, zip(*info.exchange("mpi/tried", [_has_rdma(), obstacle]), strict=True))
    if any(obstacles):
        mpi_exit.connected = False
        return None, obstacles
    with _time_limit("MPI_Comm_create_group"):
        return World(mpi.communicator(world, mpi_ranks), all(rdma)), obstacles


def _obstacle(info: JobInfo) -> str | None:
    if (loaded := sys.modules.get("mpi4py.MPI")) and loaded.Is_initialized():
        return "the script has finalized MPI" if loaded.Is_finalized() else None
    if info.launcher not in (*placement.MPI_LAUNCHERS, "srun"):
        return "it was not started by mpirun or srun. Use one of them, or `rondel run --mpi`"
    if loaded:
        return "the script has loaded mpi4py without starting MPI"
    if info.size != placement.launched().size:
        return "MPI has to be started by all ranks of the launcher. Import mpi4py.MPI before init()"
    if not find_spec("mpi4py"):
        return "mpi4py is not installed (pip install mpi4py)"
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], capture_output=True, text=True, errors="replace", timeout=60
        )
    except subprocess.TimeoutExpired:
        return "mpi4py does not load within a minute"
    if probe.returncode:
        return f"mpi4py does not load ({probe.stderr.strip().splitlines()[-1:] or probe.returncode})"
    library = " ".join(probe.stdout.strip("\0 \n").partition("\n")[0].partition(",")[0].split())
    open_mpi = "Open MPI" in library or "Spectrum" in library
    if info.launcher != "srun" and open_mpi != (info.launcher == "Open MPI"):
        return (
            f"mpi4py uses {library}, but the launcher is {info.launcher}'s. Put the launcher's libmpi on "
            "LD_LIBRARY_PATH, or build mpi4py with its mpicc (pip install --no-binary mpi4py mpi4py)"
        )
    return None


def _initialize(info: JobInfo) -> Any:
    import mpi4py

    ours = "mpi4py.MPI" not in sys.modules
    if ours:
        os.environ.setdefault("RDMAV_FORK_SAFE", "1")
        os.environ.setdefault("OMPI_MCA_mpi_warn_on_fork", "0")
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
    from mpi4py import MPI

    if ours:
        _name_interface(info.interface)
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    mpi_exit.arm(ours)
    return MPI


def _name_interface(name: str) -> None:
    """Over TCP, MPI would also try docker0 and the like, and then abort or wait for ever."""
    variables = ["FI_TCP_IFACE"]
    if not _open_mpi_names_interfaces():
        variables.append("OMPI_MCA_btl_tcp_if_include")
    if not any(port.active for port in network.infiniband_ports()):  # it would rule out RDMA devices too
        variables.append("UCX_NET_DEVICES")
    for variable in variables:
        os.environ.setdefault(variable, name)


def _open_mpi_names_interfaces() -> bool:
    """Whether the user or the site has set btl_tcp_if_include or _exclude, which would clash with ours."""
    folders = [folder for path in lineage.mapped_files("/libmpi.so") for folder in Path(path).parents]
    files = {
        Path(folder, "etc", each, "openmpi-mca-params.conf") for folder in folders for each in ("", "openmpi")
    }
    files |= {
        *Path("/etc").glob("openmpi*/openmpi-mca-params.conf"),
        Path.home() / ".openmpi/mca-params.conf",
    }
    lines = [name.removeprefix("OMPI_MCA_") for name in os.environ]
    for file in files:
        with contextlib.suppress(OSError):  # most are not there
            lines += file.read_text(errors="replace").splitlines()
    return any(line.lstrip().startswith("btl_tcp_if_") for line in lines)


def _time_limit(call: str) -> contextlib.AbstractContextManager[None]:
    advice = "Repair MPI, or do without it: RONDEL_TRANSPORT=shm."
    return mpi_exit.kill_after(call, settings.start_timeout(), advice)


def _test_ring(world: Any, mpi_ranks: list[int], info: JobInfo) -> str | None:
    """Pass one message round the hosts. MPI picks its own network, and hangs silently on the wrong one."""
    leaders = [mpi_ranks[rank] for rank in info.leaders]
    if world.rank not in leaders:
        return None
    deadline, at = time.monotonic() + _TRIAL_SECONDS, leaders.index(world.rank)
    requests = [
        world.Irecv(bytearray(1), leaders[at - 1], 32767),
        world.Issend(b".", leaders[(at + 1) % len(leaders)], 32767),
    ]
    polling.until(lambda: requests[0].Testall(requests) or time.monotonic() > deadline, lambda _: None)
    if not any(requests):
        return None
    mpi_exit.abandoned.append(requests)
    return (
        f"MPI passed no message between hosts in {_TRIAL_SECONDS} s. Tell it which network to use: "
        f"`--mca btl_tcp_if_include` for Open MPI, UCX_NET_DEVICES or FI_TCP_IFACE for MPICH"
    )


def _has_rdma() -> bool:
    """Whether the MPI library has mapped a network adapter into this process."""
    return any(path.startswith(_RDMA_DEVICES) for path in lineage.mapped_files("/dev/"))
