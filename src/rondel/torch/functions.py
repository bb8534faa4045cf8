"""Sends Python objects, model weights and optimizer state between ranks."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rondel.errors import MismatchError
from rondel.runtime import collectives
from rondel.runtime.events import MOST_TENSORS
from rondel.runtime.group import Group
from rondel.torch import no_compile
from rondel.torch.process_sets import ProcessSet, global_process_set, refuse

__all__ = ["allgather_object", "broadcast_object", "broadcast_optimizer_state", "broadcast_parameters"]


def _gather_bytes(group: Group, name: str, data: bytes, **options: Any) -> list[memoryview]:
    payload = torch.frombuffer(bytearray(data or b" "), dtype=torch.uint8)[: len(data)]  # it refuses b""
    length = torch.tensor([len(data)], device="cpu")
    lengths, joined = group.engine.run(collectives.allgather(group, name, [length, payload], **options))
    return [part.numpy().data for part in joined.split(lengths.tolist()) if len(part)]


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """The root's object, which may be anything that cloudpickle takes."""
    group = process_set._group or refuse(process_set)
    if root_rank not in group.members:
        raise ValueError(f"root_rank {root_rank!r} is not among the {group.size} ranks of this broadcast.")
    is_root = root_rank == group.engine.rank
    data = cloudpickle.dumps(obj) if is_root else b""
    received = _gather_bytes(group, f"broadcast_object {name or ''}".strip(), data, root=int(root_rank))
    if not received:
        raise MismatchError(f"rank {root_rank} has joined, so it cannot be the root of a broadcast.")
    return obj if is_root else pickle.loads(received[0])


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Every rank's object, in rank order."""
    group = process_set._group or refuse(process_set)
    received = _gather_bytes(group, f"allgather_object {name or ''}".strip(), cloudpickle.dumps(obj))
    return [pickle.loads(data) for data in received]


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite tensors with the root's: a `state_dict()`, or tensors, or (name, tensor) pairs."""
    group = process_set._group or refuse(process_set)
    named: list[Any]
    if isinstance(params, Mapping):
        named = [
            (key, value)
            for key, value in params.items()
            if isinstance(value, Tensor) or not (value is None or str(key).endswith("_extra_state"))
        ]
    elif isinstance(params, Iterable) and not isinstance(params, Tensor | str):
        named = [item if isinstance(item, tuple) else (index, item) for index, item in enumerate(params)]
    else:
        named = [(None, params)]
    if not all(len(item) == 2 and isinstance(item[1], Tensor) and item[0] is not None for item in named):
        raise ValueError(
            "broadcast_parameters takes model.state_dict(), named_parameters() or a list of tensors."
        )
    by_device: dict[torch.device, list[tuple[str, Tensor]]] = {}
    for label, tensor in sorted(named, key=lambda item: str(item[0])):
        by_device.setdefault(tensor.device, []).append((str(label), tensor))
    for alike in by_device.values():
        for start in range(0, len(alike), MOST_TENSORS):
            labels, tensors = zip(*alike[start : start + MOST_TENSORS], strict=True)
            group.engine.run(collectives.broadcast(group, "parameters", tensors, root_rank, labels))


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: Any = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Give all ranks the root's optimizer state and options. `model` is not needed."""
    is_root = root_rank == (process_set._group or refuse(process_set)).engine.rank
    state = optimizer.state_dict() if is_root else None
    # A GPU tensor would be unpickled on the root's GPU, so it travels on the CPU, marked.
    sent = tree_map_only(Tensor, lambda tensor: tensor if tensor.is_cpu else _OnDevice(tensor.cpu()), state)
    received = broadcast_object(sent, root_rank, "optimizer state", process_set)
    if is_root:
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    optimizer.load_state_dict(_place(received, params[0].device))
    # load_state_dict casts tensors to their parameter's type, and garbles strings.
    saved = [index for group in received.get("param_groups", ()) for index in group["params"]]
    for index, param in zip(saved, params, strict=False):
        if index in received.get("state", ()):
            optimizer.state[param] = _place(received["state"][index], param.device)


class _OnDevice:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def _place(state: Any, device: torch.device) -> Any:
    return tree_map_only(_OnDevice, lambda marked: marked.tensor.to(device), state)


no_compile.module(globals())
