"""Every collective gives what Gloo gives, or what plain PyTorch does where Gloo cannot."""

import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import horovod.torch as hvd
from rondel import DeadlockError, MismatchError


def values(*shape, dtype=torch.float32, rank=None):
    seed = torch.Generator().manual_seed(dist.get_rank() if rank is None else rank)
    return torch.randint(1, 6, shape, generator=seed).to(dtype)


def every_collective(group, dtype, width, async_op):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root, results = dist.get_global_rank(group, 1), {}

    def made(*shape):
        return values(*shape, width, dtype=dtype)

    def room(*shape):
        return torch.zeros(*shape, width, dtype=dtype)

    def call(name, function, output, *args, **options):
        work = function(output, *args, group=group, async_op=async_op, **options)
        assert work.wait() if async_op else work is None
        results[name] = output

    ops = ["SUM", "PRODUCT", "MIN", "MAX"] + (["AVG"] if dtype.is_floating_point else ["BAND", "BOR", "BXOR"])
    for op in ops:
        call(op, dist.all_reduce, made(2), getattr(ReduceOp, op))
    call("broadcast", dist.broadcast, made(2), root)
    call("reduce", dist.reduce, made(2), root)
    if rank != 1:
        del results["reduce"]
    call("all_gather", dist.all_gather, [room(2) for _ in range(size)], made(2))
    call("reduce_scatter", dist.reduce_scatter, room(2), list(made(size, 2)))
    call("scatter", dist.scatter, room(2), list(made(size, 2)) if rank == 1 else None, root)
    call("even", dist.all_to_all_single, room(2 * size), made(2 * size))
    sent, due = [(rank + 2 * to) % 3 for to in range(size)], [(by + 2 * rank) % 3 for by in range(size)]
    call("uneven", dist.all_to_all_single, room(sum(due)), made(sum(sent)), due, sent)
    gathered = list(room(size, 2)) if rank == 1 else []
    call("gather's input", dist.gather, made(2), gathered or None, root)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # later versions prefer other names
        call("all_gather_into_tensor", dist.all_gather_into_tensor, room(2 * size), made(2))
        call("reduce_scatter_tensor", dist.reduce_scatter_tensor, room(2), made(2 * size))
        call("all_reduce_coalesced", dist.all_reduce_coalesced, [made(1), made(3)])
        rows = [[room(1), room(3)] for _ in range(size)]
        call("all_gather_coalesced", dist.all_gather_coalesced, rows, [made(1), made(3)])
    dist.barrier(group)
    return results | {"gather": gathered}


@pytest.mark.parametrize(
    ("dtype", "width", "async_op"),
    [
        (torch.float32, 70001, False),
        (torch.bfloat16, 1, True),
        (torch.int64, 5, True),
        (torch.uint8, 3, False),
    ],
)
def test_collectives_give_gloos_results(like_gloo, dtype, width, async_op):
    like_gloo(every_collective, dtype, width, async_op)


def test_repeated_calls_follow_their_tensors_and_are_checked_again(like_gloo):
    def run(group):
        rank, results = dist.get_rank(), []
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        for turn in range(4):
            mixed, gathered = torch.zeros(6, 2), torch.zeros(18, 2)
            tensor = (values(6, 2) + turn) if turn < 3 else values(2, 6).T
            splits = [2, 2, 2] if turn == 2 and rank == 1 else None
            dist.all_to_all_single(mixed, tensor.contiguous(), splits, splits, group)
            gather(gathered, tensor if dist.get_backend(group) == "rondel" else tensor.contiguous(), group)
            results += [mixed, gathered]
            time.sleep(0.02 * (turn == rank))  # so that the others lose patience, and take the usual way
        for _ in range(2 * (dist.get_backend(group) == "rondel")):
            with pytest.raises(MismatchError, match=r"rank 1 .*sends 6 elements to rank 0"):
                dist.all_to_all_single(
                    torch.zeros(6, 2), values(6, 2), None, [3, 2, 1] if rank == 1 else None
                )
            with pytest.raises(MismatchError, match="has room for 2"):
                dist.all_to_all_single(torch.zeros(3, 2), values(6, 2))
        return results

    like_gloo(run)


def test_subgroups_give_gloos_results(like_gloo):
    def run(parent):
        groups = [dist.new_group(ranks, backend=dist.get_backend(parent)) for ranks in ([0, 2], [1, 2])]
        mine = [group for group in groups if group != dist.GroupMember.NON_GROUP_MEMBER]
        return [every_collective(group, torch.float32, 3, False) for group in mine]

    like_gloo(run)


def test_sparse_complex_empty_and_scalar_tensors_give_gloos_results(like_gloo):
    def run(group):
        rank = dist.get_rank()
        sparse = torch.sparse_coo_tensor([[rank, 3, 3]], values(3, 2), (5, 2), check_invariants=True)
        scalar = torch.tensor([2.0]) if rank else torch.tensor(3.0)
        weights = torch.nn.Parameter(values(2, 1, 3))
        tensors = [sparse, values(4) * (1 + 2j), torch.empty(0, 3), scalar, weights]
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
        told = torch.zeros(1) if rank else torch.tensor(7.0)
        dist.broadcast(told, 0, group)
        return [*tensors, told]

    like_gloo(run)


def test_object_collectives_carry_any_size(in_group, transport):
    def run():
        rank, everyone, at_root, mine = dist.get_rank(), [None] * 3, [None] * 3, [None]
        word = "x" * 1000 * rank
        dist.all_gather_object(everyone, word)
        dist.gather_object(word, at_root if rank == 2 else None, dst=2)
        dist.scatter_object_list(mine, everyone[::-1] if rank == 1 else None, src=1)
        dist.broadcast_object_list(told := [rank, word], src=2)
        letter = [{"from": rank}]
        if rank == 0:
            dist.send_object_list(letter, 1)
        if rank == 1:
            assert dist.recv_object_list(letter, 0) == 0
        return everyone, at_root, mine, told, letter

    words = ["", "x" * 1000, "x" * 2000]
    for rank, got in enumerate(in_group(3, transport, run)):
        at_root = words if rank == 2 else [None] * 3
        assert got == (words, at_root, [words[2 - rank]], [2, words[2]], [{"from": rank // 2 * 2}])


def test_what_gloo_refuses_or_garbles_gives_plain_pytorchs_results(in_group, transport):
    def run():
        rank, same = dist.get_rank(), torch.testing.assert_close
        given = torch.stack([values(6, 4, rank=each) for each in range(3)])
        dist.all_reduce((tensor := values(6, 4))[:, ::2])
        same((tensor[:, ::2], tensor[:, 1::2]), (given.sum(0)[:, ::2], given[rank, :, 1::2]))
        dist.reduce(tensor := values(6, 4).T, 1)
        same(tensor.T, given.sum(0) if rank == 1 else given[rank])
        dist.all_reduce(tensor := values(6, 4, dtype=torch.int16), ReduceOp.AVG)
        same(tensor, (given.sum(0) // 3).short())
        dist.all_reduce(tensor := values(6, 4), dist._make_nccl_premul_sum(0.5))
        same(tensor, given.sum(0) / 2)
        dist.all_reduce(tensor := values(6, 4) > 4)
        same(tensor.view(torch.uint8), (given > 4).any(0).byte())
        dist.all_gather(list((columns := torch.zeros(4, 6, 3)).unbind(2)), values(6, 4).T)
        same(columns, given.permute(2, 1, 0))
        dist.all_gather(parts := [torch.zeros(each, 4) for each in range(3)], given[rank, :rank])
        same(parts, [given[each, :each] for each in range(3)])
        dist.all_to_all(parts := list(torch.zeros(3, rank + 1, 4)), list(given[rank].split([1, 2, 3])))
        same(parts, list(given.split([1, 2, 3], 1)[rank]))
        dist.reduce_scatter(
            part := torch.zeros(4, rank + 1).T, list(given[rank].split([1, 2, 3])), ReduceOp.MAX
        )
        same(part, given.amax(0).split([1, 2, 3])[rank])
        (stacked := torch.zeros(3, 6, 4))[rank] = given[rank]
        dist.group.WORLD._allgather_base(stacked, stacked[rank]).wait()
        same(stacked, given)
        (options := dist.GatherOptions()).rootRank = 1
        dist.group.WORLD.gather_single(stacked := torch.zeros(4, 18).T, given[rank], options).wait()
        same(stacked, given.view(18, 4) * (rank == 1))

    in_group(3, transport, run)


def test_the_groups_own_methods_take_their_short_forms(like_gloo):
    def run(group):
        tensors, parts = list(values(4, 3)), list(torch.zeros(3, 3))
        group.allreduce([tensors[0]]).wait()
        group.allreduce(tensors[1], ReduceOp.MAX).wait()
        group.allreduce([tensors[2]], op=ReduceOp.MIN).wait()
        group.broadcast(tensors[3], 2).wait()
        group.allgather(parts, values(3)).wait()
        group.barrier().wait()
        return tensors + parts

    like_gloo(run)


def test_a_mismatch_shows_what_each_rank_passed_and_the_group_goes_on(in_group, transport):
    def run():
        odd, texts = dist.get_rank() == 1, []
        for call in (
            lambda: dist.all_reduce(torch.ones(2 + odd)),
            lambda: dist.all_reduce(torch.ones(2), ReduceOp.MAX if odd else ReduceOp.SUM),
            lambda: dist.barrier() if odd else dist.broadcast(torch.ones(2), 0),
            lambda: dist.all_reduce(torch.ones(2).to([torch.float, torch.int][odd]), async_op=True).wait(),
            lambda: dist.all_gather(list(torch.ones(3, 2)), torch.ones(2 + odd)),
            lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3), None, [2, 1, 0] if odd else None),
            lambda: dist.reduce(torch.ones(2), int(odd)),
        ):
            with pytest.raises(MismatchError) as caught:
                call()
            texts.append(" ".join(word for word in str(caught.value).split() if "(node" not in word))
        dist.all_reduce(tensor := torch.ones(2))
        assert tensor.tolist() == [3, 3]
        return texts

    first, *others = in_group(3, transport, run)
    assert others == [first, first]
    for text, words in zip(
        first,
        [
            "ranks 0, 2 float32 [2] ",
            "rank 1 float32 [2] op=Max",
            "rank 1 barrier",
            "rank 1 int32 [2]",
            "rank 1 float32 [3]",
            "rank 1 sends 2 elements to rank 0",
            "rank 1 float32 [2] op=Sum root=1",
        ],
        strict=True,
    ):
        assert words in text


def test_bad_arguments_are_refused_before_anything_is_sent(in_group):
    def run():
        one = torch.ones(2)
        for words, call in {
            "one part for each": lambda: dist.all_gather([one], one),
            "2 times as large": lambda: dist.group.WORLD._allgather_base(torch.ones(5), one),
            "one type and device": lambda: dist.group.WORLD._allgather_base(torch.ones(4).int(), one),
            "cannot cut 3 rows": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
            "no rank 5": lambda: dist.broadcast(one, group_src=5),
            "expanded": lambda: dist.all_gather([torch.ones(1).expand(2), one], one),
            "not defined for torch.float32": lambda: dist.all_reduce(one, ReduceOp.BAND),
            "cannot send to": lambda: dist.isend(one, group_dst=5),
        }.items():
            with pytest.raises(ValueError, match=words):
                call()
        dist.barrier()

    in_group(2, "shm", run)


def test_both_doors_work_in_one_process_and_neither_closes_the_other(ranks, in_group, transport):
    def run():
        pending = dist.all_reduce(first := torch.ones(2), async_op=True)
        second = hvd.allreduce(torch.ones(3), op=hvd.Sum)
        pending.wait()
        with pytest.raises(DeadlockError):
            hvd.barrier() if dist.get_rank() else dist.barrier()
        return dist.get_rank(), hvd.rank(), [*first.tolist(), *second.tolist()]

    assert in_group(2, transport, run) == [(rank, rank, [2] * 5) for rank in range(2)]
    assert ranks(2, transport).run(lambda: hvd.allgather_object(hvd.rank())) == [[0, 1]] * 2


def test_a_tensor_that_is_listed_twice_is_reduced_once(in_group):
    def body():
        tensor = torch.full((2,), 4.0 * dist.get_rank())
        dist.group.WORLD.allreduce_coalesced([tensor, tensor], dist.AllreduceCoalescedOptions()).wait()
        return tensor.tolist()

    assert in_group(2, "shm", body) == [[4, 4]] * 2


@pytest.mark.parametrize("shift", [0, 7, 100_000])
def test_an_output_may_share_memory_with_its_input(in_group, transport, shift):
    def run():
        rank, n = dist.get_rank(), 400_002
        splits = [[2, 100_000, 300_000], [300_000, 2, 100_000], [100_000, 300_000, 2]]
        due = [row[rank] for row in splits]
        calls = [  # the lengths of the output and of the input
            (lambda y, x: dist.all_to_all_single(y, x, due, splits[rank]), n, n),
            (dist.all_to_all_single, n, n),
            (lambda y, x: dist.all_to_all([*y.chunk(3)][::-1], [*x.chunk(3)]), n, n),
            (dist.all_gather_into_tensor, n, n // 3),
            (dist.reduce_scatter_tensor, n // 3, n),
        ]
        for call, room, length in calls * 2:  # the second time it is cached
            memory, want = torch.arange(n + shift) + 10**7 * rank, torch.zeros(room, dtype=torch.int64)
            call(want, memory[:length].clone())
            call(memory[shift : shift + room], memory[:length])
            assert torch.equal(memory[shift : shift + room], want)

    in_group(3, transport, run)
