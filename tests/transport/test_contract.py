"""Every transport gives the five operations one meaning. Each rank can build every rank's input."""

import functools
import math

import pytest
import torch
from torch.testing import assert_close

import horovod.torch as hvd
from rondel.runtime import job
from rondel.transport.gloo import Gloo, GlooLinks
from rondel.transport.interface import Reduction
from rondel.transport.staged import Staged
from rondel.transport.tiers import Tiers

same = functools.partial(assert_close, rtol=0, atol=0, equal_nan=True, check_device=False)
FOLDS = {"sum": torch.sum, "min": torch.amin, "max": torch.amax, "product": torch.prod}
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.int64, torch.bool]


def keeps_the_contract(transport, me, size, device="cpu", long=1_200_003, wide_sums=True):
    dice = torch.Generator().manual_seed(size)

    def rows(count, dtype=torch.float32):
        return torch.randint(-4, 5, (size, count), generator=dice).to(dtype)

    def reduced(values, how):
        cut = torch.clone if values.is_floating_point() else torch.trunc
        total = FOLDS[how.op](cut(values.double() * how.prescale), 0)
        total = total * how.postscale / how.divisor
        return (total if values.is_floating_point() else total.long()).to(values.dtype)

    def own(values):
        return values[me].to(device, copy=True)

    def reduces(inputs, how, wants=None):
        wants = wants or [reduced(each, how) for each in inputs]
        sources = [*map(own, inputs)]
        targets = [*map(torch.empty_like, sources)]
        transport.allreduce(sources, targets, how)
        same((targets, sources), (wants, [each[me] for each in inputs]))
        parts = sources[-1].tensor_split(size)
        transport.reducescatter(parts, part := torch.empty_like(parts[me]), how)
        same(part, wants[-1].tensor_split(size)[me])
        transport.allreduce(sources, sources, how)
        same(sources, wants)

    for dtype in DTYPES:
        for how in [
            Reduction("sum", divisor=4),
            *map(Reduction, FOLDS),
            *(Reduction(op, 0.5, 1.5) for op in FOLDS),
        ]:
            reduces([rows(count, dtype) for count in (0, 131, 2)], how)
    for dtype in (torch.float32, torch.bfloat16, torch.int16):
        reduces([rows(count, dtype) for count in (7, 40_000, 0, 30_000, long)], Reduction("sum", divisor=2))

    # The sum overflows a half, and its parts vanish beside 256 in a bfloat16.
    for count in (1, 50_000) * wide_sums:
        large = torch.full((size, count), 60000.0, dtype=torch.float16)
        reduces([large], Reduction("sum", divisor=size), [large[0]])
        uneven = torch.tensor([256.0] + [1.0] * (size - 1), dtype=torch.bfloat16)
        reduces([uneven[:, None].repeat(1, count)], Reduction("sum"))
    for dtype in (torch.float16, torch.bfloat16):  # an average is rounded once, among subnormals too
        tiny = (rows(1000) * 301 * torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps).to(dtype)
        reduces([tiny], Reduction("sum", divisor=2))
    odd = torch.cat([torch.eye(size) * value - 1 for value in (2.0, -3.0)] + [rows(size)], 1)
    odd[:, -size:][torch.eye(size, dtype=torch.bool)] = math.nan
    for op in ("min", "max"):
        reduces([odd], Reduction(op))

    noise = [torch.randn(size, long, generator=dice)[me].to(device)]
    transport.allreduce(noise, noise, Reduction("sum", divisor=size))
    transport.allgather(noise[0], copies := [torch.empty_like(noise[0]) for _ in range(size)])
    same(copies, noise * size)

    for root in range(size):
        inputs = [rows(3, torch.int16), rows(0), rows(long), rows(5, torch.float64)]
        transport.broadcast(tensors := [*map(own, inputs)], root)
        same(tensors, [each[root] for each in inputs])

    for counts in ([0], [0, 1], [0, 0, 0, 5], [0, 3, long // 3]):
        picks = torch.tensor(counts)[torch.randint(len(counts), (size, size), generator=dice)]
        parts = [[rows(count, torch.int16)[0] for count in row] for row in picks.tolist()]
        wants = [row[me] for row in parts]
        targets = [torch.empty_like(want, device=device) for want in wants]
        transport.alltoall([part.to(device) for part in parts[me]], targets, 2 * int(picks.max()))
        same(targets, wants)
        targets = [torch.empty_like(want, device=device) for want in parts[0]]
        transport.allgather(parts[0][me].to(device), targets)
        same(targets, parts[0])
        inputs = [rows(count) for count in picks[0].tolist()]
        transport.reducescatter([*map(own, inputs)], part := own(inputs[me]), Reduction("sum"))
        same(part, inputs[me].sum(0))


def as_routed(members, device="cpu", **options):
    if hvd.rank() in members:
        transport = job.current.routes.find(members, torch.empty(0, device=device).device)
        keeps_the_contract(transport, members.index(hvd.rank()), len(members), device, **options)
    hvd.barrier()


def test_the_whole_job(ranks, transport):
    ranks(3, transport).run(as_routed, (0, 1, 2))


@pytest.mark.parametrize(
    ("members", "long"), [((0, 1), 100_003), ((1, 2), 3_500_003), ((2,), 100_003)], ids=str
)
def test_a_subgroup_within_or_across_hosts(ranks, members, long):
    ranks(3, "hosts").run(as_routed, members, long=long)


@pytest.mark.parametrize("hosts", [[[0, 2], [1, 3]], [[0], [1, 2, 3]], [[0, 3], [1], [2]]], ids=str)
def test_any_spread_of_ranks_over_hosts(ranks, hosts):
    def body():
        me, links = hvd.rank(), GlooLinks(job.current.info, job.current.engine.tick)
        near = next(tuple(host) for host in hosts if me in host)
        connect = functools.partial(links.get, Gloo, str(hosts))
        inner = job.current.routes.host.transport(near) if len(near) > 1 else None
        keeps_the_contract(Tiers(hosts, me, inner, connect, 512 << 10), me, 4, long=600_003)
        hvd.barrier()
        links.close()

    ranks(4).run(body)


def test_staging_through_copies(ranks):
    def body():
        cpu = torch.device("cpu")
        keeps_the_contract(Staged(job.current.routes.find((0, 1, 2), cpu), cpu), hvd.rank(), 3)

    ranks(3).run(body)


@pytest.mark.parametrize("gpus", ["nccl", "shared gpu"])
def test_cuda_tensors(ranks, gpus):
    ranks(3, gpus).run(as_routed, (0, 1, 2), "cuda", long=100_003, wide_sums=gpus != "nccl")
