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
from rondel.runtime import collectives, layouts
from rondel.runtime.group import Group

_SHORT = 248  # bytes
_PICKLED_BYTES = 64  # a CPU tensor as small as a step count is not worth sending apart


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _unpickle(data: memoryview) -> Any:
    # Inference tensors could not be trained later, and torch rebuilds sparse ones on the default device.
    with torch.inference_mode(False), ignore_default_device():
        return pickle.loads(data)


def broadcast(group: Group, value: Any, root: int = 0, name: str | None = None) -> Any:
    """The length goes first, and takes a short pickle along."""
    is_root, name = root == group.engine.rank, f"broadcast_object {name or ''}".strip()
    data = cloudpickle.dumps(value) if is_root else b""
    head = _tensor(len(data).to_bytes(8, "little") + data[:_SHORT].ljust(_SHORT))
    group.engine.run(collectives.broadcast(group, name, [head], root))
    length, payload = int.from_bytes(head[:8].numpy().data, "little"), head[8:]
    if length > _SHORT:
        payload = _tensor(data) if is_root else payload.new_empty(length)
        group.engine.run(collectives.broadcast(group, name, [payload], root))
    return value if is_root else _unpickle(payload[:length].numpy().data)


def allgather(group: Group, value: Any, name: str | None = None) -> list[Any]:
    payload, name = _tensor(cloudpickle.dumps(value)), f"allgather_object {name or ''}".strip()
    length = torch.tensor([len(payload)], device="cpu")
    lengths, joined = group.engine.run(collectives.allgather(group, name, [length, payload]))
    return [_unpickle(part.numpy().data) for part in joined.split(lengths.tolist())]


def broadcast_tensors(group: Group, named: Iterable[tuple[Any, Tensor]], root: int = 0) -> None:
    """In place. Ranks match tensors by name."""
    by_device: dict[torch.device, list[tuple[str, Tensor]]] = {}
    for label, tensor in sorted(named, key=lambda item: str(item[0])):
        by_device.setdefault(tensor.device, []).append((str(label), tensor))
    for items in by_device.values():
        for start in range(0, len(items), MOST_TENSORS):
            labels, tensors = zip(*items[start : start + MOST_TENSORS], strict=True)
            group.engine.run(collectives.broadcast(group, "parameters", tensors, root, labels))


class _Outline:
    """Takes a tensor's place in a pickle, where one from a GPU would open the root's GPU on every rank."""

    def __init__(self, tensor: Tensor) -> None:
        self.on_cpu, self.form = tensor.is_cpu, None
        plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad
        if plain and layouts.is_dense(tensor) and (not self.on_cpu or tensor.nbytes > _PICKLED_BYTES):
            self.form = tensor.shape, tensor.stride(), tensor.dtype  # its values follow the pickle
        self.tensor: Any = None if self.form else tensor.cpu()

    def allocate(self, gpu: torch.device) -> Tensor:
        assert self.form
        shape, stride, dtype = self.form
        self.tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu" if self.on_cpu else gpu)
        return self.tensor


def _filled(state: Any, device: torch.device) -> Any:
    return tree_map_only(_Outline, lambda each: each.tensor if each.on_cpu else each.tensor.to(device), state)


@torch.inference_mode(False)
def broadcast_optimizer(group: Group, optimizer: Optimizer, root: int = 0) -> None:
    """The state's structure goes as a pickle, and its tensors from memory to memory, or from GPU to GPU."""
    is_root, outlines = root == group.engine.rank, dict[Tensor, _Outline]()
    params = [param for each in optimizer.param_groups for param in each["params"]]
    gpu = next((param.device for param in params if not param.is_cpu), torch.device("cuda"))
    state = optimizer.state_dict() if is_root else None
    state = tree_map_only(Tensor, lambda tensor: outlines.setdefault(tensor, _Outline(tensor)), state)
    apart = {tensor: each for tensor, each in outlines.items() if each.form}
    state, coming = broadcast(group, (state, [*apart.values()]), root, "optimizer state")
    sent = [tensor if tensor.is_cpu else tensor.to(gpu) for tensor in apart]
    broadcast_tensors(group, enumerate(sent if is_root else [each.allocate(gpu) for each in coming]), root)
    if not is_root:
        optimizer.load_state_dict(_filled(state, params[0].device))
        for param, entries in state_by_param(optimizer, state):
            optimizer.state[param] = _filled(entries, param.device)


def state_by_param(optimizer: Optimizer, state_dict: Any) -> Iterator[tuple[Tensor, Any]]:
    """To undo the harm of `load_state_dict`, which casts tensors and garbles strings."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    indices = [index for group in state_dict.get("param_groups", ()) for index in group["params"]]
    for index, param in zip(indices, params, strict=False):
        if index in state_dict.get("state", ()):
            yield param, state_dict["state"][index]
