"""What each reduce operation means, in terms of what transports offer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.runtime import layouts
from rondel.runtime.group import Group
from rondel.transport.interface import Reduction, Transport
from rondel.transport.packing import BITWISE, flat
from rondel.transport.pair import Pair
from rondel.transport.tiers import Tiers

_KERNELS = {"Average": "sum", "Sum": "sum", "Min": "min", "Max": "max", "Product": "product"}
_BITWISE = {"And": "and", "Or": "or", "Xor": "xor"}  # rare enough that most transports do them by gathering
_HALVES = torch.float16, torch.bfloat16
_NEGLIGIBLE = 1e-150  # a squared norm that Adasum takes for zero


class Op(NamedTuple):
    name: str  # Average, Sum, Adasum, Min, Max, Product, And, Or or Xor
    prescale: float = 1.0
    postscale: float = 1.0
    rounded: bool = False  # whether a host's sum of 16-bit floats may be rounded before it leaves the host

    def options(self) -> dict[str, Any]:
        if self.rounded:
            return {"op": self.name, "prescale": self.prescale, "postscale": self.postscale, "rounded": True}
        if self.prescale == 1 and self.postscale == 1:
            return {"op": self.name}
        return {"op": self.name, "prescale": self.prescale, "postscale": self.postscale}

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Op":
        return cls(*options.values())

    def has_kernel(self) -> bool:
        return self.name in _KERNELS

    def reduction(self, size: int) -> Reduction:
        return Reduction(
            _KERNELS.get(self.name) or _BITWISE[self.name],
            self.prescale,
            self.postscale,
            size if self.name == "Average" else 1,
        )


def check(op: Op, tensors: Sequence[Tensor]) -> None:
    for dtype in {tensor.dtype for tensor in tensors}:
        if dtype.is_complex:
            allowed = op.name in ("Average", "Sum", "Product")
        elif dtype.is_floating_point:
            allowed = dtype.itemsize > 1 and op.name not in _BITWISE
        else:
            allowed = op.name != "Adasum" and layouts.dtype_name(dtype).startswith(("int", "uint", "bool"))
        if not allowed:
            raise ValueError(f"{op.name} is not defined for {dtype}. Convert the tensor first.")


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(flat(tensor)) if tensor.is_complex() else tensor


def _by_gathering(op: Op, tensor: Tensor, transport: Transport) -> bool:
    if op.name in _BITWISE:
        return not isinstance(transport, Pair)
    return op.name == "Product" and tensor.is_complex()


@torch.inference_mode()
def _fold(op: Op, rows: Tensor, target: Tensor) -> None:
    if op.name in _BITWISE:
        for row in rows[1:]:
            BITWISE[_BITWISE[op.name]](rows[0], row, out=rows[0])
        flat(target).copy_(rows[0])
    else:
        flat(target).copy_((rows * op.prescale).prod(0) * op.postscale)


def allreduce(group: Group, op: Op, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Move the data of an agreed allreduce of dense tensors."""
    transport = group.transport(sources[0].device)
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for source, target in zip(sources, targets, strict=True):
        alike = by_dtype.setdefault(source.dtype, ([], []))
        alike[0].append(source)
        alike[1].append(target)
    for dtype, (sources, targets) in by_dtype.items():
        if _by_gathering(op, sources[0], transport):
            for source, target in zip(sources, targets, strict=True):
                rows = source.new_empty(group.size, source.numel())
                transport.allgather(source, rows.unbind())
                _fold(op, rows, target)
            continue
        if dtype.is_complex:
            sources, targets = [*map(_real, sources)], [*map(_real, targets)]
        how = op.reduction(group.size)
        if op.rounded and isinstance(transport, Tiers) and how.op == "sum" and dtype in _HALVES:
            transport.allreduce_rounded(sources, targets, how)
        else:
            transport.allreduce(sources, targets, how)


def reducescatter(group: Group, op: Op, sources: Sequence[Tensor], target: Tensor) -> None:
    """Move the data of an agreed reducescatter of contiguous tensors."""
    transport = group.transport(target.device)
    if _by_gathering(op, target, transport):
        rows = target.new_empty(group.size, target.numel())
        transport.alltoall(sources, rows.unbind(), max(source.nbytes for source in sources))
        return _fold(op, rows, target)
    if target.is_complex():
        sources, target = [*map(_real, sources)], _real(target)
    transport.reducescatter(sources, target, op.reduction(group.size))


def _adasum_weights(products: Tensor, leaves: list[Tensor]) -> Tensor:
    """Each leaf, and the result, is a weighted sum of the members' tensors, whose dot products are given."""

    def combine(a: Tensor, b: Tensor) -> Tensor:
        dot = a @ products @ b
        return torch.stack(
            [x * (1 - dot / (2 * n) if (n := x @ products @ x) > _NEGLIGIBLE else 1) for x in (a, b)]
        ).sum(0)

    while len(leaves) > 1:  # an odd one out moves up a level unchanged
        leaves = [*map(combine, leaves[::2], leaves[1::2]), *leaves[len(leaves) // 2 * 2 :]]
    return leaves[0]


@torch.inference_mode()
def adasum(group: Group, op: Op, source: Tensor, target: Tensor) -> None:
    """Each member takes one slice of everybody's tensor, so neither work nor memory grows with the group."""
    transport = group.transport(source.device)
    parts = flat(layouts.plain(source)).tensor_split(group.size)
    rows = source.new_empty(group.size, len(parts[group.index]))
    transport.alltoall(parts, rows.unbind(), parts[0].nbytes)
    rows = rows.double() * op.prescale
    products = rows @ rows.T
    transport.allreduce([products], [products], Reduction("sum"))
    leaves = list(torch.eye(group.size, dtype=torch.float64, device="cpu"))
    if not source.is_cpu and torch.distributed.is_nccl_available():
        # As in Horovod, whose scripts scale the learning rate for it: GPUs of one host are averaged first.
        hosts = [group.engine.hosts[rank] for rank in group.members]
        shares = [leaves[0].new_tensor([name == host for name in hosts]) for host in dict.fromkeys(hosts)]
        leaves = [share / share.sum() for share in shares]
    weights = _adasum_weights(products.cpu(), leaves).to(rows.device)
    result = source.new_empty(source.numel())
    transport.allgather((weights @ rows * op.postscale).to(source.dtype), result.tensor_split(group.size))
    target.data.copy_(result.view(source.shape))
