"""RONDEL_ADOPT=1: groups that ask for Gloo or NCCL run on rondel, and keep the name that they asked for.

torch builds those two backends itself, and lets no plug-in take their names. So `adopt` wraps the one
function through which `init_process_group` and `new_group` make a group. Seen in torch 2.8 to 2.14.
"""

import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import wraps
from importlib import import_module
from typing import Any

from rondel.text.messages import say, say_once

_BACKENDS, _DEVICES = {"gloo", "nccl", "rondel"}, {"cpu", "cuda"}


def _c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def _adoptable(backend: str) -> bool:
    by_device = _c10d().BackendConfig(backend).get_device_backend_map()
    return set(by_device) <= _DEVICES and set(by_device.values()) <= _BACKENDS


def adopt(rendezvous: Callable[[str], Any]) -> None:
    """`rendezvous(url)` returns the store, the rank and the size, or None to leave env:// to torch."""
    c10d, handlers = _c10d(), sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    make_group, torchs_handler = c10d._new_process_group_helper, handlers["env"]

    def handle_env(url: str, **options: Any) -> Iterator[Any]:
        found = None if c10d.is_initialized() else rendezvous(url)
        return iter([found]) if found else torchs_handler(url, **options)

    @wraps(make_group)
    def make_adopted_group(
        size: int, rank: int, ranks: list[int], backend: str, *rest: Any, **more: Any
    ) -> Any:
        # Libraries make a second group without ranks to reach another job, such as an inference server.
        if not _adoptable(backend) or (c10d.is_initialized() and not ranks):
            say_once(f'a "{backend}" group stays with torch: rondel adopts Gloo and NCCL, within one job.')
            return make_group(size, rank, ranks, backend, *rest, **more)
        group, store = make_group(size, rank, ranks, c10d.Backend("rondel"), *rest, **more)
        if group in c10d._world.pg_map:  # this rank is a member
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))
        return group, store

    c10d._new_process_group_helper, handlers["env"] = make_adopted_group, handle_env
    # A torch without NCCL lacks its default timeout, and the version that the profiler, distributed
    # checkpoints and the logging of a collective's error ask for when a group has that name.
    c10d.default_pg_nccl_timeout = c10d.default_pg_nccl_timeout or timedelta(minutes=10)
    if not hasattr(c10d.torch._C, "_nccl_version"):
        import_module("torch.cuda.nccl").version = lambda: (0, 0, 0)  # type: ignore[attr-defined]


def suggest() -> None:
    """For the exit of a process that was not adopted. torch remembers its last default group's backend."""
    c10d = _c10d()
    if c10d._backend and "rondel" not in c10d._backend and _adoptable(c10d._backend):
        name = "default" if c10d._backend == c10d.Backend.UNDEFINED else f'"{c10d._backend}"'
        say(f"this job used torch's {name} backend. `rondel run --adopt` runs it on rondel, with no edit.")
