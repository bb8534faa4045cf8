"""Sums between hosts in 8 bits a value: the format, and the exchange.

A block is 260 bytes: a float32 scale, then 256 signed codes. One that had an infinity or a NaN has NaN for
its scale. The native kernels (csrc/int8.h) and the torch operations here give the same bits.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rondel import settings
from rondel.compat.serialization import copy_all
from rondel.transport.interface import Reduction, Transport
from rondel.transport.routes import NATIVE

if NATIVE:
    from rondel import _core

BLOCK = 256
_SCALE_BYTES = 4
_BLOCK_BYTES = _SCALE_BYTES + BLOCK
_LEAST_SCALE = 2.0**-100


def block_count(tensor: Tensor) -> int:
    return -(-tensor.numel() // BLOCK)


def places(values: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `values` in the shapes of `tensors`. Each begins a block, so no two share a scale."""
    sizes = [size for tensor in tensors for size in (tensor.numel(), -tensor.numel() % BLOCK)]
    parts = values.view(-1).split_with_sizes(sizes)[::2]
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def scales(blocks: Tensor) -> Tensor:
    return blocks.view(torch.float32)[..., :1]


def _codes(blocks: Tensor) -> Tensor:
    return blocks.view(torch.int8)[..., _SCALE_BYTES:]


def room(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty((*shape, _BLOCK_BYTES), dtype=torch.uint8)


def encode_(values: Tensor, blocks: Tensor) -> None:
    """Round contiguous float32 `values`, a row for each block, and leave the rounding errors in them."""
    if NATIVE and values.is_cpu:
        return _core.int8_encode(values.data_ptr(), blocks.data_ptr(), len(values), settings.kernels())
    largest = values.abs().amax(1, keepdim=True)
    spoilt = ~largest.isfinite()
    scale = largest.masked_fill_(spoilt, 0).mul_(1 / 127).clamp_(min=_LEAST_SCALE)
    codes = values.masked_fill_(spoilt, 0).mul(scale.reciprocal()).round_()
    _codes(blocks).copy_(codes)
    values.sub_(codes.mul_(scale))
    scales(blocks).copy_(scale.masked_fill_(spoilt, torch.nan))


def decode(rows: Tensor, factor: float, targets: Sequence[Tensor]) -> None:
    """Write the sum of contiguous rows of blocks, times `factor`, to `targets`, as `places` lays them out."""
    if not (NATIVE and rows.is_cpu):
        total = _codes(rows[0]) * scales(rows[0])
        for row in rows[1:]:
            total += _codes(row) * scales(row)
        return copy_all(list(targets), places(total.mul_(factor), targets))
    address = rows.data_ptr()
    for target in targets:
        direct = target.dtype == torch.float32 and target.is_contiguous()
        total = target if direct else target.new_empty(target.shape, dtype=torch.float32)
        arguments = factor, total.data_ptr(), total.numel(), settings.kernels()
        _core.int8_decode(address, len(rows), rows.shape[1], *arguments)
        address += block_count(target) * _BLOCK_BYTES
        if not direct:
            target.copy_(total)


def exchange(
    values: Tensor, hosts: list[list[int]], me: int, connect: Callable[[tuple[int, ...]], Transport]
) -> Tensor:
    """Rows of blocks whose sum is that of all ranks' `values`, less the rounding errors that it leaves there.

    A host's ranks first add their values exactly. Each lane, which is one rank of every host, then takes a
    slice across. All ranks get the same bytes.
    """
    local = next(host for host in hosts if me in host)
    place, lanes = local.index(me), min(map(len, hosts))

    def slices(array: Tensor) -> list[Tensor]:
        return [*array.tensor_split(lanes), *[array[:0]] * (len(local) - lanes)]

    parts = slices(values)
    if inner := connect(tuple(local)) if len(local) > 1 else None:
        inner.reducescatter(parts, parts[place], Reduction("sum"))
        for part in parts[:place] + parts[place + 1 :]:
            part.zero_()
    rows = room(values, 2 if len(hosts) == 2 else 1, len(values))
    by_row = [*map(slices, rows)]
    if len(parts[place]):
        lane, host = connect(tuple([host[place] for host in hosts])), hosts.index(local)
        if len(hosts) == 2:  # one trip and one rounding, for the same bytes
            encode_(parts[place], by_row[host][place])
            lane.allgather(by_row[host][place], [row[place] for row in by_row])
        else:
            _sum_in_shares(lane, len(hosts), host, parts[place], by_row[0][place])
    for row in by_row if inner else ():
        inner.allgather(row[place], row)  # type: ignore[union-attr]
    return rows


def _sum_in_shares(lane: Transport, hosts: int, me: int, values: Tensor, blocks: Tensor) -> None:
    """Each host sums one share and rounds it again, so it sends under 2 bytes a value at any size."""
    encode_(values, blocks)
    shares, errors = blocks.tensor_split(hosts), values.tensor_split(hosts)[me]
    received, total = room(values, hosts, len(errors)), torch.empty_like(errors)
    lane.alltoall(shares, received.unbind(), shares[0].nbytes)
    decode(received, 1.0, [total])
    encode_(errors.add_(total), shares[me])
    lane.allgather(shares[me], shares)
