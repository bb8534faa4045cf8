"""The rendezvous: gives the ranks of a job a store, a secret, and an address at which each is reached."""

import contextlib
import functools
import multiprocessing
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rondel import settings
from rondel.bootstrap import elastic_client, placement, publishers, root_address
from rondel.bootstrap.placement import Placement
from rondel.errors import StartError, name_ranks
from rondel.net import probe
from rondel.net.store import Store
from rondel.net.store_server import StoreServer
from rondel.system import network
from rondel.text.messages import say, say_once
from rondel.text.tables import fold_hosts


@dataclass
class JobInfo:
    """What a rank knows of its job after the rendezvous."""

    launcher: str
    rank: int
    size: int
    store: Store
    secret: bytes
    server: StoreServer | None = None
    hosts: list[list[int]] = field(default_factory=list)  # the ranks of each host, by lowest rank
    host_names: list[str] = field(default_factory=list)  # by rank
    # By rank, the local rank and size of those that the launcher numbers otherwise than `hosts` does.
    renumbered: dict[int, tuple[int, int]] = field(default_factory=dict)
    address: str = "127.0.0.1"  # where every other rank can reach this one
    interface: str = "lo"
    failed_probes: list[str] = field(default_factory=list)  # why better interfaces were passed over

    @property
    def leaders(self) -> list[int]:
        """The first rank of each host."""
        return [ranks[0] for ranks in self.hosts]

    @property
    def host(self) -> list[int]:
        """The ranks of this rank's host."""
        return next(ranks for ranks in self.hosts if self.rank in ranks)

    @functools.cached_property
    def local_places(self) -> list[tuple[int, int]]:
        """Each rank's local rank and local size, as scripts see them."""
        places = {rank: (local, len(host)) for host in self.hosts for local, rank in enumerate(host)}
        return [self.renumbered.get(rank, places[rank]) for rank in range(self.size)]

    def exchange(self, topic: str, value: Any, wanted: list[int] | None = None) -> list[Any]:
        """Every rank's `value`, in rank order. It waits for all ranks. Use each topic only once.

        Equal values travel once. Where they differ, name the ranks that are `wanted`; the others' are None.
        """
        return self.gather(topic, value, range(self.size), wanted)

    def gather(
        self,
        topic: str,
        value: Any,
        ranks: Sequence[int],
        wanted: list[int] | None = None,
        explain: Callable[[list[Any]], str] | None = None,
    ) -> list[Any]:
        """`exchange` among `ranks` only, with `wanted` counted within them.

        If some are missing, `explain` describes the others' values.
        """

        def absent() -> tuple[str, str]:
            missing = [rank for at, rank in enumerate(ranks) if at not in found]
            if explain:
                return name_ranks(missing), explain([found[at] for at in sorted(found)])
            where = fold_hosts(self.host_names[rank] for rank in missing)
            return f"{name_ranks(missing)} on {where}", ""

        limit, warning = settings.start_timeout(), root_address.WARNING_SECONDS
        found: dict[int, Any] = {}
        me = ranks.index(self.rank)
        ask = functools.partial(self.store.gather, topic, me, len(ranks), value, wanted=wanted)
        try:
            found = ask(min(limit, warning))
            if len(found) < len(ranks) and limit > warning:
                if me == min(found):
                    say("still waiting for {} to start. {}".format(*absent()).strip())
                found = ask(limit - warning)
        except OSError as error:
            if not found:
                owner = "the launcher" if self.launcher == "rondel" else "rank 0"
                raise StartError(
                    f"rank {self.rank} lost {owner} while starting: {error}. See its output."
                ) from error
        if len(found) < len(ranks):
            who, details = absent()
            what, fix = "finish init()", "See their output"
            if explain:
                what, fix = "call init()", "Call it on every rank"
            problem = f"{who} did not {what} within {limit:g} s. {details}".strip()
            raise StartError(f"{problem}\n{fix}, or allow more time with HOROVOD_START_TIMEOUT.")
        if self.server:  # our caller may next block with the GIL held, as in MPI_Init, and stop the server
            self.server.flush()
        return [found[at] for at in range(len(ranks))]

    def close(self) -> None:
        self.store.close()
        if self.server:
            self.server.close()


def meet(torch_store: Any = None, rank: int | None = None, size: int | None = None) -> JobInfo:
    """Collective. `init_process_group` passes its store, rank and size; `hvd.init` passes nothing."""
    place = _place(torch_store, rank, size)
    server, tried = None, ""
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as listening:
        if place.launcher == "rondel" and elastic_client.is_worker():
            place, store, secret = elastic_client.join()
        elif place.launcher == "rondel":
            store, secret = _launcher_store(place)
        elif place.rank:
            store, secret = root_address.connect(place, publishers.choose(place, torch_store))
        else:
            chosen = publishers.choose(place, torch_store)
            server, store, secret, tried = root_address.serve(place, chosen, listening, on_failure)
        info = JobInfo(place.launcher, place.rank, place.size, store, secret, server)
        on_failure.callback(store.close)
        _gather_hosts(info, tried)
        if place.launcher != "rondel":
            _gather_local_places(info, place)
        listening.close()
        _choose_address(info)
        on_failure.pop_all()
    return info


def _place(torch_store: Any, rank: int | None, size: int | None) -> Placement:
    place = placement.launched()
    rank, size = place.rank if rank is None else rank, place.size if size is None else size
    if not 0 <= rank < size:
        raise StartError(f"there is no rank {rank} in a job of {size}. Ranks count from 0.")
    # Set by multiprocessing while a spawned child imports its parent's modules. It has no public name.
    if size > 1 and getattr(multiprocessing.current_process(), "_inheriting", False):
        raise StartError(
            f"a child of rank {rank}, such as a loader worker, has called init() while importing the script "
            'again, and would wait for ranks that never come. Call it under `if __name__ == "__main__":`.'
        )
    # The children of mp.spawn inherit variables that describe their parent.
    if size != place.size or (torch_store is not None and multiprocessing.parent_process()):
        if torch_store is None and size > 1:
            raise StartError(
                f"a job of {size} ranks was asked for, but {place.size} were started. "
                "Leave out rank and world_size, or pass an init_method as well."
            )
        return Placement("spawn", rank, size)
    tasks = os.environ.get("SLURM_NTASKS", "")
    if place.launcher == "alone" and tasks.isdecimal() and int(tasks) > 1:
        say_once(
            f"this Slurm job has {tasks} tasks, but the script was started directly and runs as one process. "
            "To use them all, start it with `srun python ...` or `rondel run python ...`."
        )
    return place if rank == place.rank else replace(place, rank=rank, local_rank=None)


def _launcher_store(place: Placement) -> tuple[Store, bytes]:
    where = os.environ["RONDEL_STORE"]
    try:
        store, secret = elastic_client.connect(), bytes.fromhex(settings.secret())
        number = elastic_client.next_turn(store, f"inits/{place.rank}")
    except (OSError, ValueError) as error:
        raise StartError(
            f"rank {place.rank} on {socket.gethostname()} cannot reach its launcher at {where}: {error!r}. "
            "If `rondel run` did not start this process, unset RONDEL_STORE."
        ) from error
    store.prefix = f"{number}/"
    return store, secret


def _gather_hosts(info: JobInfo, tried: str) -> None:
    def explain(arrived: list[Any]) -> str:
        count = Counter(name for _, name in arrived)
        step = placement.srun_step() if info.launcher == "srun" else []
        if short := [host for host, tasks in step if count[host] < tasks]:
            return f"Ranks are missing on {fold_hosts(short)}. {tried}"
        return f"The others are on {fold_hosts(count)}. {tried}"

    name = (info.launcher == "srun" and os.environ.get("SLURMD_NODENAME")) or socket.gethostname()
    identities = info.gather("start/hosts", [network.machine(), name], range(info.size), explain=explain)
    hosts: dict[str, list[int]] = {}
    for rank, (machine, name) in enumerate(identities):
        hosts.setdefault(machine, []).append(rank)
        info.host_names.append(name)
    info.hosts = list(hosts.values())


def _gather_local_places(info: JobInfo, place: Placement) -> None:
    """Pods on the host's network are one host here, but each has GPUs of its own, which count from 0."""
    usual = place.local_rank in (None, info.host.index(info.rank)) and place.local_size in (
        None,
        len(info.host),
    )
    told = info.exchange("start/local", None if usual else [place.local_rank, place.local_size])
    for host in info.hosts:
        if any(told[rank] for rank in host):
            given = [told[rank] or [None, None] for rank in host]
            local_ranks = [index if local is None else local for index, (local, _) in enumerate(given)]
            for rank, local, (_, size) in zip(host, local_ranks, given, strict=True):
                info.renumbered[rank] = local, size or max(local_ranks) + 1


def _choose_address(info: JobInfo) -> None:
    leaders, first = info.leaders, info.host[0]
    outcome: Any = None
    if len(leaders) > 1 and info.rank == first:

        def gather(topic: str, value: Any, wanted: list[int] | None) -> list[Any]:
            return info.gather(topic, value, leaders, wanted)

        try:
            names = [info.host_names[rank] for rank in leaders]
            chosen, info.failed_probes = probe.find(leaders.index(info.rank), names, info.secret, gather)
            outcome = [chosen.address, chosen.name]
        except StartError as error:
            outcome = str(error)
    if info.server and info.server.conflicts:  # nobody knows which claimant is this job's, so all ranks fail
        outcome = root_address.conflict(*info.server.conflicts[0])
    # Also a barrier: no rank may go on to a second `init` while rank 0 still publishes this one's address.
    outcomes = info.exchange("start/address", outcome, [0, first])  # a failed probe fails on every host
    if errors := [outcomes[rank] for rank in (0, first) if isinstance(outcomes[rank], str)]:
        raise StartError(errors[0])
    if outcome := outcomes[first]:
        info.address, info.interface = outcome
