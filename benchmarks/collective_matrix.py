"""The part `collectives` of hosts.py: each collective, type, operation and size, on rondel and on Gloo.

A size is that of a rank's largest tensor. Only reductions depend on the type. Unless sizes are given, the
two largest leave out some pairs of type and operation, and the largest takes a third of the turns.
"""

import ctypes
import functools
import itertools
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from rondel.bench.runner import gather
from rondel.bench.timing import WrongResult

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
KINDS = (*REDUCTIONS, "broadcast", "all_gather", "all_to_all", "gather", "scatter", "send")
DTYPES = ("float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64")
OPS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
OPS |= {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
SIZES = (64 << 10, 1 << 20, 16 << 20, 100_000_000)
PERIOD = 256  # elements after which the values repeat


def cases(kinds, dtypes, ops, sizes):
    for size, kind in itertools.product(sizes or SIZES, kinds or KINDS):
        if kind not in REDUCTIONS:
            yield kind, (dtypes or DTYPES)[0], "", size
            continue
        for dtype, op in itertools.product(dtypes or DTYPES, ops or OPS):
            defined = not op.startswith("B") if "float" in dtype else op != "AVG"  # on Gloo
            plain = dtype == "float32" and op in ("SUM", "AVG")
            once = op == "SUM" or dtype == "int32"
            chosen = {SIZES[-2]: once or kind == "all_reduce", SIZES[-1]: once and kind == "all_reduce"}
            if defined and (sizes or plain or chosen.get(size, True)):
                yield kind, dtype, op, size


def bind(kind, op, group, data, out):
    """The call, and where it leaves its result on this rank. Both tensors have a row for each rank."""
    rank, size = dist.get_rank(), len(data)
    options = {"group": group, **({"op": getattr(dist.ReduceOp, op)} if op else {})}
    gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    whole, nothing = data.view(-1), data[:0]
    ends = {0: (dist.send, whole, size - 1, nothing), size - 1: (dist.recv, whole, 0, data)}
    function, *arguments, result = {
        "all_reduce": (dist.all_reduce, whole, data),
        "reduce": (dist.reduce, whole, 0, nothing if rank else data),
        "reduce_scatter": (scatter_single, out[0], whole, out[0]),
        "broadcast": (dist.broadcast, whole, 0, data),
        "all_gather": (gather_single, out.view(-1), data[0], out),
        "all_to_all": (dist.all_to_all_single, out.view(-1), whole, out),
        "gather": (dist.gather, data[0], None if rank else [*out], 0, nothing if rank else out),
        "scatter": (dist.scatter, out[0], None if rank else [*data], 0, out[0]),
        "send": ends.get(rank, (dict, nothing)),
    }[kind]
    return functools.partial(function, *arguments, **options), result


def expected(kind, op, values):
    """A period of each row of the result, from `values[rank, row]`."""
    rank = dist.get_rank()
    if op:
        total = functools.reduce(OPS[op], values)
        total = total / len(values) if op == "AVG" else total
        return total[rank] if kind == "reduce_scatter" else total
    moved = {"all_gather": values[:, 0], "gather": values[:, 0], "all_to_all": values[:, rank]}
    return moved.get(kind, values[0, rank] if kind == "scatter" else values[0])


def cpu_clocks(runner):
    """Of this rank, and on a host's first rank those of the host's other processes, such as its monitor."""
    ranks = gather((os.uname().nodename, os.getpid()))
    near = [pid for host, pid in ranks if host == ranks[runner.rank][0]]
    first, clocks = near[0] == ranks[runner.rank][1], [time.CLOCK_PROCESS_CPUTIME_ID]
    for pid in set(psutil.pids()) - set(near) if first else ():
        if not ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock := ctypes.c_int())):
            clocks.append(clock.value)
    return clocks, first


def measure(runner, groups, rounds, kinds, dtypes, ops, sizes):
    """For each case: both times in ms, then rondel's speed, CPU and bytes over Gloo's."""
    counter = Path("/sys/class/net", runner.report["interface"], "statistics/tx_bytes")
    (clocks, first), ranks = cpu_clocks(runner), runner.size
    memory = torch.zeros(2, max(1 << 20, *(sizes or SIZES)), dtype=torch.uint8)

    def cpu():
        return sum(map(time.clock_gettime, clocks))

    def sent():
        runner.barrier()
        return int(counter.read_text()) * first

    def turn(variant, case, check):
        kind, dtype, op, size = case
        dtype, batch = getattr(torch, dtype), max(1, (1 << 18) // size)
        count = size // dtype.itemsize // ranks // PERIOD * PERIOD
        data, out = memory[:, : batch * ranks * count * dtype.itemsize].view(dtype).view(2, batch, ranks, -1)
        values = torch.randint(1, 4, (ranks, ranks, 1, PERIOD), generator=dice).to(dtype)
        data.view(batch, ranks, -1, PERIOD).copy_(values[runner.rank])
        calls = [bind(kind, op, groups[variant], *pair) for pair in zip(data, out, strict=True)]
        before = sent()
        runner.barrier()
        cpu_start, start = cpu(), time.perf_counter()
        for call, _ in calls:
            call()
        spent = time.perf_counter() - start, cpu() - cpu_start, sent() - before
        if check and len(result := calls[-1][1]):
            got = result.view(-1, count // PERIOD, PERIOD).view(torch.int64)
            if not torch.equal(got, expected(kind, op, values).view(torch.int64).expand_as(got)):
                raise WrongResult(f"{variant[0]} gave rank {runner.rank} a wrong result for {case}.")
        return [each / batch for each in spent]

    dice, rows = torch.Generator().manual_seed(0), []
    for case in cases(kinds, dtypes, ops, sizes):
        samples, order = defaultdict(list), [*groups]
        for index in range(rounds if sizes or case[3] < SIZES[-1] else rounds // 3 or 1):
            for variant in order:
                samples[variant].append(turn(variant, case, not index))
            order.append(order.pop(0))
        everyone, best = gather(dict(samples)), {}
        for variant in groups:
            turns = [
                [*zip(*each, strict=True)] for each in zip(*(own[variant] for own in everyone), strict=True)
            ]
            figures = [
                statistics.median(over(each[at]) for each in turns) for at, over in enumerate((max, sum, sum))
            ]
            best[variant[0]] = min(figures, best.get(variant[0], figures))
        ours, gloos = best["rondel"], best["Gloo"]
        ratios = gloos[0] / ours[0], ours[1] / gloos[1], ours[2] / gloos[2]
        rows.append([case, ours[0] * 1e3, gloos[0] * 1e3, *ratios])
    return rows
