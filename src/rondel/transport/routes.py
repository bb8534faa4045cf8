"""Chooses the transport for each group and device."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from rondel import settings
from rondel.bootstrap import placement
from rondel.bootstrap.rendezvous import JobInfo
from rondel.errors import StartError, name_ranks
from rondel.text.messages import say_once
from rondel.transport import mpi, mpi_start, nccl
from rondel.transport.gloo import Gloo, GlooLinks, GlooPair
from rondel.transport.interface import Link, Tick, Transport
from rondel.transport.pair import Pair
from rondel.transport.staged import Staged
from rondel.transport.tiers import ROUND_BYTES, Tiers

if TYPE_CHECKING:
    from rondel.transport.shm import HostMemory

_CPU = torch.device("cpu")
NATIVE = find_spec("rondel._core") is not None
_NO_CORE = (
    "the native core is missing, since rondel was installed without a C++ compiler. To get it, install a "
    "compiler (such as g++) and Python's headers, then repeat the pip install with --force-reinstall "
    "--no-deps --no-cache-dir"
)


def _cause(obstacles: list[str | None]) -> str:
    first = next(filter(None, obstacles))
    return f"{name_ranks(rank for rank, text in enumerate(obstacles) if text == first)}: {first}."


def _connector(
    open_link: Callable[[tuple[int, ...]], Link], members: tuple[int, ...]
) -> Callable[[tuple[int, ...]], Link]:
    return lambda indices: open_link(tuple(members[index] for index in indices))


class Routes:
    """Collective to construct."""

    def __init__(self, info: JobInfo, tick: Tick, launched: Callable[[Any], None]) -> None:
        """`launched` is given the Work of each agreed call that is enqueued on NCCL."""
        self._info, self._tick, self.hosts = info, tick, info.hosts
        self._transports: dict[Hashable, dict[tuple[int, ...], Transport]] = {}  # by owner
        self._owners: Counter[Hashable] = Counter()
        self.gloo = GlooLinks(info, tick)
        self._on_gpus: dict[tuple[int, ...], tuple[Transport | None, torch.device]] = {}
        self.nccl = nccl.Communicators(info, tick, launched)
        self.direct: dict[Hashable, nccl.Communicator | None] = {}  # by owner; see runtime/direct.py
        self._links: dict[tuple[int, ...], Link] = {}
        self._host_of = {rank: host[0] for host in info.hosts for rank in host}
        mpi_launcher = info.launcher in placement.MPI_LAUNCHERS
        own: list[Any] = [settings.transport(), None if NATIVE else _NO_CORE]
        own += [settings.checked_cuda_calls(), torch.backends.cuda.is_built()]
        requests, lacks, checked, built = zip(*info.exchange("transport", own), strict=True)
        self._requested, self.checked, self._all_native = set(requests), any(checked), not any(lacks)
        self.may_run_ahead = any(built) and not self.checked  # whether any rank's calls may, on a GPU
        self.host = None if "gloo" in self._requested else self._share_memory(list(lacks))
        self.local = self.host is not None and len(info.hosts) == 1
        wanted = "mpi" in self._requested or (mpi_launcher and self._requested == {"auto"})
        self._mpi = self._start_mpi() if wanted and not self.local and "gloo" not in self._requested else None
        self.rdma = bool(self._mpi and self._mpi.rdma)
        self.name = "shared memory" if self.local else "MPI" if self._mpi else "Gloo"
        if self.host and 1 < len(info.hosts) < info.size:
            self.name = f"shared memory + {self.name}"

    def _share_memory(self, obstacles: list[str | None]) -> "HostMemory | None":
        if not any(obstacles):
            from rondel.transport import shm

            host, obstacles = shm.share(self._info, self._tick)
            if host:
                return host
        self._fall_back("shm", "using Gloo, which is slower than shared memory.", obstacles)
        return None

    def _start_mpi(self) -> mpi_start.World | None:
        if len(self._info.hosts) == 1:
            return None
        world, obstacles = mpi_start.start(self._info)
        if not world:
            self._fall_back("mpi", "using Gloo between hosts, not MPI.", obstacles)
        return world

    def _fall_back(self, request: str, warning: str, obstacles: list[str | None]) -> None:
        if request in self._requested:
            raise StartError(f"RONDEL_TRANSPORT={request} cannot be met. {_cause(obstacles)}")
        if self._info.rank == 0:
            say_once(f"{warning} {_cause(obstacles)}")

    def share_memory(self, members: tuple[int, ...]) -> bool:
        """Whether CPU tensors pass among `members` without a network."""
        return self.host is not None and (self.local or len({self._host_of[rank] for rank in members}) == 1)

    def find(self, members: tuple[int, ...], device: torch.device, owner: Hashable = None) -> Transport:
        """Collective among `members` the first time, so call it only for an agreed collective.

        Gloo's threads and connections belong to `owner`, or else to `members`, until that is released.
        """
        transport, home = None, _CPU
        if device.type == "cuda":
            # One GPU of a rank serves all its others, since ranks need not change devices in step.
            if members not in self._on_gpus:
                self._on_gpus[members] = self._between_gpus(members, device)
            transport, home = self._on_gpus[members]
        transport = transport or self._between_cpus(members, owner or members)
        return transport if device == home else Staged(transport, home)

    def _between_cpus(self, members: tuple[int, ...], owner: Hashable) -> Transport:
        if self.host and self.share_memory(members):
            return self.host.transport(members)
        me, transports = members.index(self._info.rank), self._transports.setdefault(owner, {})
        if members in transports:
            return transports[members]
        if len(members) == 2 and not self._mpi:
            link = self.gloo.get(GlooPair, owner, members)
            return transports.setdefault(members, Pair(me, link, self._all_native))
        hosts: dict[int, list[int]] = {}
        for index, rank in enumerate(members):
            hosts.setdefault(self._host_of[rank] if self.host else rank, []).append(index)
        near = next(tuple(members[index] for index in host) for host in hosts.values() if me in host)
        inner = self.host.transport(near) if self.host and len(near) > 1 else None
        open_link = self._mpi_link if self._mpi else partial(self.gloo.get, Gloo, owner)
        connect = _connector(open_link, members)
        return transports.setdefault(members, Tiers(list(hosts.values()), me, inner, connect, ROUND_BYTES))

    def _between_gpus(
        self, members: tuple[int, ...], device: torch.device
    ) -> tuple[Transport | None, torch.device]:
        """No transport means that of the CPU."""
        info, me, topic = self._info, members.index(self._info.rank), f"gpus/{hash(members)}"
        gpu = nccl.identity(device)
        while len(gpus := info.store.gather(topic, info.rank, len(members), gpu, 0.1)) < len(members):
            self._tick(None)
        if not self.nccl_suits(members, gpus):
            return None, _CPU
        link = self.nccl.open(("agreed", members), members, device)  # all groups share it, until the job ends
        if not self.checked:
            return nccl.Native(len(members), me, link), device
        apart = [[index] for index in range(len(members))]  # NCCL has tiers of its own
        return Tiers(apart, me, None, lambda _: link, nccl.ROUND_BYTES), device

    def nccl_suits(self, members: tuple[int, ...], gpus: Mapping[int, str | None]) -> bool:
        obstacle = "RONDEL_TRANSPORT is gloo." if "gloo" in self._requested else nccl.obstacle(gpus)
        if members[0] == self._info.rank and len(members) > 1:
            say_once("CUDA tensors go " + (f"through host memory: {obstacle}" if obstacle else "over NCCL."))
        return not obstacle

    def _mpi_link(self, ranks: tuple[int, ...]) -> Link:
        """All groups share it, until the job ends."""
        if ranks not in self._links:
            assert self._mpi
            self._links[ranks] = mpi.Mpi(mpi.communicator(self._mpi.comm, list(ranks)), self._tick)
        return self._links[ranks]

    def new_owner(self, name: str, members: tuple[int, ...]) -> Hashable:
        """For a group that each member destroys in its own time. A later group may have the same name."""
        self._owners[name, members] += 1
        return name, members, self._owners[name, members]

    def release(self, owner: Hashable) -> None:
        """Its calls must have finished on this rank."""
        self._transports.pop(owner, None)
        self.gloo.close(owner)
        if self.direct.pop(owner, None):
            self.nccl.close(flush=True, key=owner)

    def close(self, clean: bool = False) -> None:
        """`clean` if no rank is known to have failed, and the GPU has finished all calls."""
        self.nccl.close(flush=clean)
        self.direct.clear()
        self.gloo.close()
        for link in self._links.values():
            link.close()
        if self._mpi:
            mpi.Mpi(self._mpi.comm, self._tick).close()
        self._transports, self._on_gpus, self._links, self.host, self._mpi = {}, {}, {}, None, None
