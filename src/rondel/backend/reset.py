"""Moves torch.distributed from one round of an elastic job to the next.

Groups of all ranks stay the same objects, since DDP, comm hooks and scripts hold on to them.
"""

import functools
import weakref
from collections.abc import Callable

import torch.distributed as dist
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from rondel.backend.process_group import ProcessGroupRondel
from rondel.compat import elastic
from rondel.errors import MismatchError
from rondel.runtime import job

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_STALE = (
    "this group is from before a reset, which only groups of all ranks survive. "
    "Make it inside the function that has @elastic.run."
)


@functools.cache
def watch_wrappers() -> None:
    """Note each DDP that is made from now on. A state may hold only the module inside it."""

    def note(module: Module, *_: object) -> None:
        if isinstance(module, DistributedDataParallel):
            _wrappers.add(module)

    register_module_module_registration_hook(note)


class Reset:
    """`meet()` joins the next round and returns its store. `attach(group, timeout)` moves a group there."""

    def __init__(
        self, meet: Callable[[], dist.Store], attach: Callable[[ProcessGroupRondel, float], None]
    ) -> None:
        self._meet, self._attach = meet, attach
        self._timeouts: dict[ProcessGroupRondel, float] = {}  # of the groups that go on

    def leave(self) -> None:
        if not (joined := job.current):  # the last attempt to join has failed
            return
        groups, timeouts = elastic.groups(), joined.engine.timeouts
        kept = [each for each in groups if isinstance(each, ProcessGroupRondel) and each.spans_job()]
        self._timeouts = {each: timeouts.get(each.group_name) or self._timeouts[each] for each in kept}
        for group in reversed(groups):
            group.abort()
            if group not in kept:
                dist.destroy_process_group(group)
        job.leave("dist")
        joined.engine.failure = MismatchError(_STALE)

    def join(self) -> None:
        store = self._meet()
        for group, timeout in self._timeouts.items():
            self._attach(group, timeout)
        assert job.current
        # New workers have made fewer groups, and would give the next one another name.
        named = job.current.engine.run(job.current.group().call("groups", None, note=elastic.groups_named()))
        elastic.renumber(list(self._timeouts), store, job.current.size, max(named.values()))
        for wrapper in _wrappers:
            if wrapper.process_group in self._timeouts:
                elastic.rebuild_reducer(wrapper)
