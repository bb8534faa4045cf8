"""Repeated calls on one host skip the matcher. They must give what first calls give."""

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
import rondel.backend  # noqa: F401
from health.jobs import eventually
from rondel import MismatchError
from rondel.runtime import job


@pytest.mark.parametrize("size", [2, 3])
def test_a_repeated_call_follows_its_root_operation_values_and_layout(ranks, size):
    def body():
        dist.init_process_group("rondel")
        rank, root = hvd.rank(), torch.tensor(0)

        def values(owner, strided=False):
            x = torch.arange(size * (2 if step < 12 else 40_000)) % 97 + 1000 * owner + step
            return x.repeat_interleave(2)[::2] if strided else x

        for step in range(24):
            odd = step % 12 > 5 and rank == step // 2 % size  # this rank alone cannot use its cached call
            source = step % 2
            op, fold = (dist.ReduceOp.MAX, torch.amax) if source else (dist.ReduceOp.SUM, torch.sum)
            dist.broadcast(x := values(rank, odd), source)
            assert torch.equal(x, values(source))
            assert torch.equal(hvd.broadcast_(values(rank, odd), root.fill_(source)), values(source))
            want = fold(torch.stack([*map(values, range(size))]), 0).chunk(size)[rank]
            x = values(rank, odd)
            part = x.chunk(size)[rank] if step % 3 else torch.empty_like(want)
            dist.reduce_scatter_tensor(part, x, op)
            assert torch.equal(part, want)
            if rank < 2:
                (dist.send if rank == source else dist.recv)(x := values(rank, odd), 1 - rank)
                assert torch.equal(x, values(source))
        with pytest.raises(MismatchError, match="root=0"):
            dist.broadcast(values(rank), min(rank, 1))
        if rank < 2:
            with pytest.raises(MismatchError, match="send/recv"):
                dist.recv(values(rank)[:-1], 0) if rank else dist.send(values(rank), 1)
        dist.barrier()
        dist.destroy_process_group()

    ranks(size, "shm").run(body)


def test_a_group_keeps_the_fast_path_while_an_outsider_waits(ranks):
    def body():
        pair, engine = hvd.add_process_set([0, 1]), job.current.engine
        hvd.barrier()
        if hvd.rank() < 2:
            eventually(lambda: engine._advance() and engine._agreement.busy([2]), lambda: "rank 2 is late")
            before, calls = engine._serial, 10_000  # they fill the log
            for step in range(calls):
                assert hvd.allreduce_(torch.tensor(step), op=hvd.Sum, process_set=pair) == 2 * step
            assert engine._serial - before < calls  # only calls that reach the matcher are numbered
        hvd.barrier()
        hvd.remove_process_set(pair)

    ranks(3, "shm").run(body)
