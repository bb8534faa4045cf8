"""Horovod's calls that send Python objects, model weights and optimizer state."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rondel.compat.serialization import EXTRA_STATE
from rondel.runtime import objects
from rondel.torch import no_compile
from rondel.torch.process_sets import ProcessSet, global_process_set, refuse

__all__ = ["allgather_object", "broadcast_object", "broadcast_optimizer_state", "broadcast_parameters"]


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """The root's object, which may be anything that cloudpickle takes."""
    return objects.broadcast(process_set._group or refuse(process_set), obj, root_rank, name)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Every rank's object, in rank order."""
    return objects.allgather(process_set._group or refuse(process_set), obj, name)


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite tensors with the root's: a `state_dict()`, or tensors, or (name, tensor) pairs."""
    group = process_set._group or refuse(process_set)
    named: list[Any] | None = None
    if isinstance(params, Mapping):
        named = [
            (key, value)
            for key, value in params.items()
            if isinstance(value, Tensor) or not (value is None or str(key).endswith(EXTRA_STATE))
        ]
    elif isinstance(params, Iterable) and not isinstance(params, Tensor | str):
        named = [item if isinstance(item, tuple) else (index, item) for index, item in enumerate(params)]
    if named is None or not all(len(p) == 2 and p[0] is not None and isinstance(p[1], Tensor) for p in named):
        raise ValueError(
            "broadcast_parameters takes model.state_dict(), named_parameters() or a list of tensors."
        )
    objects.broadcast_tensors(group, named, root_rank)


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: Any = None, process_set: ProcessSet = global_process_set
) -> None:
    """Give all ranks the root's optimizer state and options. `model` is not needed."""
    objects.broadcast_optimizer(process_set._group or refuse(process_set), optimizer, root_rank)


no_compile.module(globals())
