"""Sends Python objects, named tensors and optimizer state between the members of a group."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.agreement.events import MOST_TENSORS
from rondel.compat.serialization import ignore_default_device, tree_map_only
from rondel.errors import MismatchError
from rondel.runtime import collectives
from rondel.runtime.group import Group


def _gather(group: Group, name: str, data: bytes, **options: Any) -> list[memoryview]:
    """The data of each member that has any."""
    payload = torch.frombuffer(bytearray(data or b" "), dtype=torch.uint8)[: len(data)]  # it refuses b""
    length = torch.tensor([len(data)], device="cpu")
    lengths, joined = group.engine.run(
        collectives.allgather(group, name.strip(), [length, payload], **options)
    )
    return [part.numpy().data for part in joined.split(lengths.tolist()) if len(part)]


def _unpickle(data: memoryview) -> Any:
    # Inference tensors could not be trained later, and torch rebuilds sparse ones on the default device.
    with torch.inference_mode(False), ignore_default_device():
        return pickle.loads(data)


def broadcast(group: Group, value: Any, root: int = 0, name: str | None = None) -> Any:
    if root not in group.members:
        raise ValueError(f"root_rank {root!r} is not among the {group.size} ranks of this broadcast.")
    is_root = root == group.engine.rank
    data = cloudpickle.dumps(value) if is_root else b""
    if not (received := _gather(group, f"broadcast_object {name or ''}", data, root=int(root))):
        raise MismatchError(f"rank {root} has joined, so it cannot be the root of a broadcast.")
    return value if is_root else _unpickle(received[0])


def allgather(group: Group, value: Any, name: str | None = None) -> list[Any]:
    return [*map(_unpickle, _gather(group, f"allgather_object {name or ''}", cloudpickle.dumps(value)))]


def broadcast_tensors(group: Group, named: Iterable[tuple[Any, Tensor]], root: int = 0) -> None:
    """In place. Ranks match tensors by name."""
    by_device: dict[torch.device, list[tuple[str, Tensor]]] = {}
    for label, tensor in sorted(named, key=lambda item: str(item[0])):
        by_device.setdefault(tensor.device, []).append((str(label), tensor))
    for items in by_device.values():
        for start in range(0, len(items), MOST_TENSORS):
            labels, tensors = zip(*items[start : start + MOST_TENSORS], strict=True)
            group.engine.run(collectives.broadcast(group, "parameters", tensors, root, labels))


class _FromGpu:
    """A GPU tensor would be unpickled on the root's GPU, so it travels on the CPU, in this wrapper."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.cpu()


def _to_gpu(state: Any, device: torch.device) -> Any:
    return tree_map_only(_FromGpu, lambda wrapper: wrapper.tensor.to(device), state)


@torch.inference_mode(False)
def broadcast_optimizer(group: Group, optimizer: Optimizer, root: int = 0) -> None:
    is_root = root == group.engine.rank
    state = optimizer.state_dict() if is_root else None
    state = tree_map_only(Tensor, lambda tensor: tensor if tensor.is_cpu else _FromGpu(tensor), state)
    state = broadcast(group, state, root, "optimizer state")
    if not is_root:
        optimizer.load_state_dict(_to_gpu(state, optimizer.param_groups[0]["params"][0].device))
        for param, entries in state_by_param(optimizer, state):
            optimizer.state[param] = _to_gpu(entries, param.device)


def state_by_param(optimizer: Optimizer, state_dict: Any) -> Iterator[tuple[Tensor, Any]]:
    """To undo the harm of `load_state_dict`, which casts tensors and garbles strings."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    indices = [index for group in state_dict.get("param_groups", ()) for index in group["params"]]
    for index, param in zip(indices, params, strict=False):
        if index in state_dict.get("state", ()):
            yield param, state_dict["state"][index]
