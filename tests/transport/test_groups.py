"""What groups and peers cost in threads and descriptors."""

import itertools
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd

SUBSETS = [[*each] for size in (2, 3) for each in itertools.combinations(range(4), size)]


def held():
    process = psutil.Process()
    return process.num_threads(), process.num_fds()


def settles_at(most):
    """A thread that has been joined can still be listed for a moment."""
    deadline = time.monotonic() + 10
    while any(now > limit for now, limit in zip(held(), most, strict=True)):
        assert time.monotonic() < deadline, (held(), most)
        time.sleep(0.01)


def torch_group(members):
    group = dist.new_group(members)
    if hvd.rank() in members:
        dist.all_reduce(ones := torch.ones(100_000), group=group)
        assert (ones == len(members)).all()
        if hvd.rank() == members[0]:
            dist.send(ones, members[-1], group)
        elif hvd.rank() == members[-1]:
            dist.recv(ones, members[0], group)
        dist.destroy_process_group(group)


def process_set(members):
    added = hvd.add_process_set(members)
    if added.included():
        total = hvd.allreduce_async(torch.ones(100_000), op=hvd.Sum, process_set=added)
    hvd.remove_process_set(added)
    assert not added.included() or (hvd.synchronize(total) == len(members)).all()


def in_world(function, *args):
    import rondel.backend  # noqa: F401

    dist.init_process_group("rondel")
    function(*args)
    dist.destroy_process_group()


@pytest.mark.parametrize("use", [torch_group, process_set])
def test_destroyed_groups_leave_no_threads_or_descriptors(ranks, use):
    def body():
        before = held()
        for members in SUBSETS * 2:
            use(members)
        settles_at(before)

    ranks(4, "hosts").run(in_world, body)


def test_members_may_destroy_a_group_before_or_after_they_use_its_successor(ranks):
    def body():
        ones, old, new = torch.ones(1000), dist.new_group(), dist.new_group()
        dist.all_reduce(ones, group=old)
        for step in ("destroy", "use")[:: 1 if hvd.rank() else -1]:
            dist.all_reduce(ones, group=new) if step == "use" else dist.destroy_process_group(old)
        work = dist.all_reduce(ones, group=new, async_op=True)
        dist.destroy_process_group(new)
        work.wait()
        assert (ones == 8).all()

    ranks(2, "hosts").run(in_world, body)


def test_threads_do_not_grow_with_the_peers_of_a_rank(ranks):
    def body():
        dist.all_reduce(ones := torch.ones(1000))
        threads, descriptors = held()
        for source, target in itertools.permutations(range(3), 2):
            if hvd.rank() in (source, target):
                dist.send(ones, target) if hvd.rank() == source else dist.recv(ones, source)
        settles_at((threads, descriptors + 2))

    ranks(3, "gloo").run(in_world, body)
