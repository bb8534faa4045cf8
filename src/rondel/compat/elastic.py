"""What torch remembers of a group's ranks, and has no public way to change. Seen in torch 2.8 to 2.14."""

from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.nn.parallel import DistributedDataParallel

_world: Any = dist.distributed_c10d._world


def groups() -> list[Any]:
    """Those that this rank is in, the oldest first."""
    return list(_world.pg_map)


def groups_named() -> int:
    """How many groups have been made. torch names the next by this."""
    return int(_world.group_count)


def renumber(kept: list[Any], store: dist.Store, size: int, named: int) -> None:
    """`kept` are groups of all ranks, and there are now `size`. Later groups meet through `store`."""
    for group in kept:
        _world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
        _world.pg_map[group] = _world.pg_map[group][0], dist.PrefixStore(f"{group.group_name}/", store)
    _world.group_count = named


def _start_over(state: PowerSGDState) -> None:
    """It remembers by bucket, and all ranks must count its steps and draw its numbers alike."""
    state.iter, state.error_dict, state.p_memory_dict, state.q_memory_dict = 0, {}, {}, {}
    state.rng.seed(0)


def rebuild_reducer(ddp: DistributedDataParallel) -> None:
    """As it was when new: with no pass under way, and with the buckets that a new worker has."""
    wrapper: Any = ddp
    if "reducer" not in vars(wrapper):  # it delays the allreduce of all parameters
        return
    hook = wrapper._get_ddp_logging_data().get("comm_hook", "")
    wrapper.reducer._remove_autograd_hooks()
    wrapper.__setstate__(dict(vars(wrapper)))
    wrapper._has_rebuilt_buckets = wrapper._static_graph_delay_allreduce_enqueued = False
    wrapper.require_forward_param_sync = True
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for function, state in hooks:
        if isinstance(state, PowerSGDState):
            _start_over(state)
        wrapper.register_comm_hook(state, function)
    if hook.startswith("BuiltinCommHookType."):
        wrapper._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook.partition(".")[2]))
    if wrapper.mixed_precision:
        wrapper.reducer._set_mixed_precision_param_dtype(wrapper.mixed_precision.param_dtype)
