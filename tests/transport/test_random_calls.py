"""Seeded programs of collectives. Each rank builds all inputs, and finds the result in plain PyTorch."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import horovod.torch as hvd

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
# 8 numbers of an allreduce ride with the agreement, and 256 bytes of a send. The rest cross limits of rounds.
COUNTS = [0, 1, 7, 8, 9, 1000]
BYTES = [248, 256, 264, 70_000, 1_200_000]
OPS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
HOROVOD = {"SUM": hvd.Sum, "AVG": hvd.Average, "PRODUCT": hvd.Product, "MIN": hvd.Min, "MAX": hvd.Max}
KINDS = ["grouped", "all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all", "send"]


def reduced(rows, op):
    floats = rows.is_floating_point()
    total = functools.reduce((OPS | BITWISE)[op], rows.double() if floats else rows.long())
    divisor = len(rows) if op == "AVG" else 1
    return total.div(divisor, rounding_mode=None if floats else "trunc").to(rows.dtype)


def start(dice, members, group, process_set):
    """Draws one call, and starts it on its members. Returns how to wait, the result, and the right one."""
    kind, dtype, size = dice.choice(KINDS), dice.choice(DTYPES), len(members)
    count = dice.choice(COUNTS + [each // dtype.itemsize for each in BYTES])
    op = dice.choice([*OPS, *(() if dtype.is_floating_point or kind == "grouped" else BITWISE)])
    (root, other), later, shift = dice.sample(range(size), 2), dice.random() < 0.5, dice.choice([0, 0, 1])
    numbers = torch.Generator().manual_seed(dice.getrandbits(32))
    if hvd.rank() not in members:
        return None
    me, most = members.index(hvd.rank()), 4 if dtype.is_floating_point else 128  # integers overflow
    width = count * (size if kind in ("reduce_scatter", "all_gather", "all_to_all") else 1)
    rows = torch.randint(-most, most, (size, width), generator=numbers).to(dtype)
    memory = torch.cat([rows[me], rows.new_zeros(1)])
    own, shifted, part = memory[:width], memory[shift:][:width], slice(me * count, (me + 1) * count)
    options, how = {"group": group, "async_op": later}, getattr(dist.ReduceOp, op)
    if kind == "grouped":  # as with tied weights
        tensors = [own, own.detach(), own[count // 2 :]]
        handle = hvd.grouped_allreduce_async_(tensors, op=HOROVOD[op], process_set=process_set)
        return functools.partial(hvd.synchronize, handle), own, reduced(rows, op)
    if kind == "all_reduce":
        work, got, want = dist.all_reduce(own, how, **options), own, reduced(rows, op)
    elif kind == "reduce":
        work, got = dist.reduce(own, members[root], how, **options), own
        want = reduced(rows, op) if me == root else rows[me]
    elif kind == "reduce_scatter":  # here and below, the output lies over the input
        got, want = shifted[part], reduced(rows, op)[part]
        work = dist.reduce_scatter(got, [*own.view(size, count)], how, **options)
    elif kind == "all_gather":
        got, want = shifted, rows.view(size, size, count).diagonal().T.flatten()
        work = dist.all_gather([*got.view(size, count)], own[part], **options)
    elif kind == "all_to_all":
        work, got, want = dist.all_to_all_single(shifted, own, **options), shifted, rows[:, part].flatten()
    elif kind == "broadcast":
        work, got, want = dist.broadcast(own, members[root], **options), own, rows[root]
    elif me in (root, other):
        work = dist.isend(own, members[other], group) if me == root else dist.irecv(own, members[root], group)
        got, want = own, rows[root]
    else:
        return None
    return work.wait if work else lambda: None, got, want


def program(seed, calls):
    import rondel.backend  # noqa: F401

    dist.init_process_group("rondel")
    dice, everyone, started = random.Random(seed), [*range(hvd.size())], []
    groups = [(everyone, None, hvd.global_process_set)] * 2
    for members in ([0, 1], [0, everyone[-1]]):
        groups.append((members, dist.new_group(members), hvd.add_process_set(members)))
    for index in range(calls):
        if call := start(dice, *dice.choice(groups)):
            started.append((index, *call))
        if dice.random() < 0.5 or index == calls - 1:
            for number, wait, got, want in started:
                wait()
                close = 2 * torch.finfo(want.dtype).eps if want.is_floating_point() else 0
                assert_close(got, want, rtol=close, atol=0, msg=f"call {number} of seed {seed}")
            started.clear()
    for *_, process_set in groups:
        hvd.remove_process_set(process_set)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("size", "transport"), [(3, "shm"), (3, "gloo"), (3, "hosts"), (4, "hosts"), (3, "mpi")]
)
def test_random_calls_give_plain_pytorchs_results(ranks, size, transport):
    ranks(size, transport).run(program, f"{size} {transport}", 200)
