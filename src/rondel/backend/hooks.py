"""A communication hook for DistributedDataParallel, with which gradients cross hosts in 8 bits."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from rondel.backend import calls
from rondel.backend.process_group import ProcessGroupRondel
from rondel.backend.work import Work
from rondel.runtime import int8
from rondel.runtime.reductions import Op

__all__ = ["Int8State", "int8_hook"]

_AVERAGE = Op("Average")


class Int8State:
    """This rank's rounding errors. Give it to a TorchState, or save its `state_dict()` with the model's."""

    def __init__(self, model: DistributedDataParallel) -> None:
        group = getattr(model, "process_group", None)
        if not isinstance(group, ProcessGroupRondel):
            raise ValueError(
                'Int8State takes a DistributedDataParallel on the backend "rondel". '
                'Call dist.init_process_group("rondel"), and pass the wrapped model.'
            )
        self._subgroup = None if group is dist.group.WORLD else group  # so that the model still pickles
        self._params: list[Tensor] = [*model.parameters()]
        self._feedback = int8.Feedback()

    def state_dict(self) -> dict[str, Any]:
        self._feedback.keep(self._params)
        return self._feedback.state_dict(self._params)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feedback.load_state_dict(self._params, state)


def int8_hook(state: Int8State, bucket: dist.GradBucket) -> Future[Tensor]:
    """Use it as `model.register_comm_hook(Int8State(model), int8_hook)`."""
    process_group: Any = state._subgroup or dist.group.WORLD
    if bucket.index() == 0:  # so the last step's buckets are done
        state._feedback.keep(state._params)
    group, buffer = process_group._group, bucket.buffer()
    if buffer.is_sparse or not int8.crosses_hosts(group):
        call = calls.allreduce(group, [buffer], _AVERAGE)
    else:
        grads = bucket.gradients()
        call = state._feedback.allreduce(group, None, bucket.parameters(), grads, grads, _AVERAGE)
    future = Work(group.engine, group.engine.submit(call), [buffer]).get_future()
    return future.then(lambda done: done.value()[0])
