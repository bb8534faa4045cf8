"""Each collective against plain PyTorch. A rank builds every rank's input, and checks its own result."""

import functools
import math

import pytest
import torch
from torch.testing import assert_close

import horovod.torch as hvd

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
OTHERS = [torch.bool, torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128]
same = functools.partial(assert_close, rtol=0, atol=0, equal_nan=True)


def inputs(shape, dtype=torch.float32):
    """Small whole numbers, so that no order of summing rounds."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    rows = torch.randint(-4 if dtype.is_signed else 0, 5, (hvd.size(), *shape), generator=generator)
    return rows.to(dtype) * (1 + 1j) if dtype.is_complex else rows.to(dtype)


def own(rows):
    return rows[hvd.rank()].clone()


def wide(rows):
    return rows if rows.is_complex() else rows.double()


@pytest.mark.parametrize("size", [2, 3])
def test_every_dtype_and_shape_is_summed(ranks, transport, size):
    def body():
        for dtype in FLOATS + INTEGERS + OTHERS:
            for shape in [(), (0,), (2, 0), (1,), (3, 67), (300_001,)]:
                rows = inputs(shape, dtype)
                want, tensor = wide(rows).sum(0).to(dtype), own(rows)
                same(hvd.allreduce(tensor, op=hvd.Sum), want)
                same(tensor, own(rows))
                assert hvd.allreduce_(tensor, op=hvd.Sum) is tensor
                same(tensor, want)

    ranks(size, transport).run(body)


def test_every_operation_with_scale_factors(ranks, transport):
    def body():
        folds = {hvd.Sum: torch.sum, hvd.Min: torch.amin, hvd.Max: torch.amax, hvd.Product: torch.prod}
        for dtype in FLOATS + INTEGERS:
            rows = inputs((131,), dtype)
            cut = torch.clone if dtype.is_floating_point else torch.trunc
            for op, fold in folds.items():
                want = cut(fold(cut(rows.double() * 0.5), 0) * 1.5).to(dtype)
                same(hvd.allreduce(own(rows), op=op, prescale_factor=0.5, postscale_factor=1.5), want)
            assert_close(hvd.allreduce(own(rows)), cut(rows.double().mean(0)).to(dtype))
        rows = inputs((5,), torch.complex64)
        same(hvd.allreduce(own(rows), op=hvd.Product), rows.prod(0))

    ranks(3, transport).run(body)


def test_averages_neither_overflow_nor_lose_bits(ranks, transport):
    def body():
        for value, dtype in [(60000, torch.float16), (120, torch.int8), (2**60 + 1, torch.int64)]:
            same(hvd.allreduce(torch.tensor(value, dtype=dtype)), torch.tensor(value, dtype=dtype))
        assert hvd.allreduce(torch.tensor([1, -1]) * (1 + hvd.rank() // 2)).tolist() == [1, -1]
        assert hvd.allreduce(torch.tensor([256, 1, 1][hvd.rank()], dtype=torch.bfloat16), op=hvd.Sum) == 258

    ranks(3, transport).run(body)


def test_ranks_and_runs_get_the_same_bits(ranks, transport):
    def body():
        rows = torch.randn(hvd.size(), 500_003, generator=torch.Generator().manual_seed(1))
        first, second = (hvd.allreduce(own(rows), op=hvd.Sum) for _ in range(2))
        same(first, second)
        (same if transport == "shm" else assert_close)(first, rows[0] + rows[1] + rows[2])
        return first

    first, *others = ranks(3, transport).run(body)
    assert all(torch.equal(first, other) for other in others)


def test_any_memory_layout_is_kept(ranks, transport):
    def body():
        rows = inputs((2, 3, 4, 5))
        views = [
            lambda x: x.contiguous(memory_format=torch.channels_last),
            lambda x: x.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0),
            lambda x: torch.stack([x, x], -1)[..., 0],
        ]
        for view in [*views, views[hvd.rank()], views[0] if hvd.rank() else torch.clone]:
            same(hvd.allreduce(view(own(rows)), op=hvd.Sum), rows.sum(0))
            same(hvd.allgather(view(own(rows))), rows.flatten(0, 1))
            same(hvd.broadcast(view(own(rows)), 2), rows[2])
            tensor = view(own(rows))
            strides = tensor.stride()
            same(hvd.allreduce_(tensor, op=hvd.Max), rows.amax(0))
            same(hvd.broadcast_(tensor.copy_(own(rows)), 1), rows[1])
            assert tensor.stride() == strides
        same(hvd.allreduce(torch.ones(1).expand(3, 2), op=hvd.Sum), torch.full((3, 2), 3.0))
        rows = inputs((7,), torch.complex64)
        same(hvd.allreduce_(own(rows).conj(), op=hvd.Sum), rows.sum(0).conj())
        rows = inputs((1, 1200, 4001))
        whole = own(rows)
        hvd.allreduce_(whole[..., ::2], op=hvd.Sum)
        same(whole[..., ::2], rows.sum(0)[..., ::2])
        same(whole[..., 1::2], own(rows)[..., 1::2])

    ranks(3, transport).run(body)


def test_tensors_over_2_gib(ranks):
    def body():
        tensor = torch.full((2**31 + 12345,), hvd.rank() + 1, dtype=torch.uint8)
        tensor[-1] = 50
        hvd.allreduce_(tensor, op=hvd.Sum)
        assert (tensor[:-1].min(), tensor[:-1].max(), tensor[-1]) == (3, 3, 100)
        tensor[-2] = hvd.rank()
        assert hvd.broadcast_(tensor, 1)[-2] == 1

    ranks(2).run(body)


def test_grouped_calls_equal_separate_ones(ranks, transport):
    def body():
        rows = [inputs((5, 2)), inputs((0,)), inputs((4,), torch.int32), inputs((70_001,)), inputs((9,))]
        want = [each.sum(0, dtype=each.dtype) for each in rows]
        results = {
            list: [hvd.grouped_allreduce([*map(own, rows)], op=hvd.Sum)],
            tuple: [
                hvd.grouped_allreduce_([*map(own, rows)], op=hvd.Sum),
                hvd.synchronize(hvd.grouped_allreduce_async([*map(own, rows)], op=hvd.Sum)),
                hvd.synchronize(hvd.grouped_allreduce_async_([*map(own, rows)], op=hvd.Sum)),
            ],
        }
        for kind, each in results.items():
            for got in each:
                assert type(got) is kind
                same(list(got), want)
        gathered = tuple(each.flatten(0, 1) for each in rows)
        same(hvd.grouped_allgather([*map(own, rows)]), gathered)
        same(hvd.synchronize(hvd.grouped_allgather_async([*map(own, rows)])), gathered)
        shares = [total.tensor_split(3)[hvd.rank()] for total in want]
        same(hvd.grouped_reducescatter([*map(own, rows)], op=hvd.Sum), shares)
        same(hvd.synchronize(hvd.grouped_reducescatter_async([*map(own, rows)], op=hvd.Sum)), tuple(shares))

    ranks(3, transport).run(body)


def test_rows_move_in_uneven_amounts(ranks, transport):
    def body():
        rank = hvd.rank()
        for dtype, width in [
            (torch.bool, 3),
            (torch.int16, 1),
            (torch.complex64, 2),
            (torch.float32, 50_001),
        ]:
            rows, counts = inputs((6, width), dtype), [4, 0, 1]
            want = torch.cat([each[:count] for each, count in zip(rows, counts, strict=True)])
            same(hvd.allgather(own(rows)[: counts[rank]]), want)
            same(hvd.synchronize(hvd.broadcast_async(own(rows), 1)), rows[1])
            same(hvd.alltoall(own(rows)), rows[:, 2 * rank : 2 * rank + 2].flatten(0, 1))
            splits = [[1, 0, 5], [0, 0, 0], [2, 1, 1]]
            parts = [each[: sum(row)].split(row)[rank] for each, row in zip(rows, splits, strict=True)]
            want = torch.cat(parts), torch.tensor([row[rank] for row in splits], dtype=torch.int32)
            same(hvd.alltoall(own(rows), splits[rank]), want)
            same(hvd.synchronize(hvd.alltoall_async(own(rows), torch.tensor(splits[rank]).int())), want)
        for count, mine in [(5, [slice(2), slice(2, 4), slice(4, 5)]), (1, [slice(1), slice(0), slice(0)])]:
            rows = inputs((count, 40_001))
            assert_close(hvd.reducescatter(own(rows)), rows.mean(0)[mine[rank]])
            handle = hvd.reducescatter_async(own(rows), op=hvd.Sum, prescale_factor=2)
            same(hvd.synchronize(handle), 2 * rows.sum(0)[mine[rank]])

    ranks(3, transport).run(body)


def test_sparse_tensors_stay_sparse(ranks, transport):
    def body():
        rows = inputs((6, 4)).relu()
        rows[1] = 0
        for op, want in [(hvd.Average, rows.mean(0)), (hvd.Sum, rows.sum(0))]:
            got = hvd.sparse_allreduce_async(own(rows).to_sparse(), "sparse", op)()
            assert got._nnz() == rows.count_nonzero()
            assert_close(got.to_dense(), want)

    ranks(3, transport).run(body)


def adasum(tensors):
    """Maleki et al., "Scaling Distributed Training with Adaptive Summation", applied as a binary tree."""
    if len(tensors) == 1:
        return tensors[0]
    half = 2 ** math.ceil(math.log2(len(tensors)) - 1)
    a, b = adasum(tensors[:half]), adasum(tensors[half:])
    return sum(x * (1 - (a * b).sum() / (2 * x.square().sum())) for x in (a, b) if x.any())


@pytest.mark.parametrize("size", [2, 3, 4])
def test_adasum_follows_its_formula(ranks, size):
    def body():
        rows = [inputs((7, 3)) + 0.5, inputs((1,)) + 0.5, inputs((5,)).index_fill(0, torch.tensor(1), 0)]
        assert_close(hvd.grouped_allreduce([*map(own, rows)], op=hvd.Adasum), [*map(adasum, rows)])
        if size == 2:
            assert hvd.allreduce(torch.tensor([1.0, hvd.rank()]), op=hvd.Adasum).tolist() == [1.25, 0.75]
        weight = torch.nn.Parameter(torch.ones(7, 3))
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam([weight], lr=0.1), op=hvd.Adasum)
        (weight * own(rows[0])).sum().backward()
        optimizer.step()
        assert_close(weight.data, 1 + adasum(-0.1 * rows[0].sign()))
        same(weight.grad, own(rows[0]))

    ranks(size).run(body)


def test_gradients_follow_horovods_rules(ranks, transport):
    def body():
        def gradient(collective):
            x = torch.ones(2, requires_grad=True)
            (collective(x) * (hvd.rank() + 1)).sum().backward()
            return x.grad.tolist()

        assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum)) == [3, 3]
        assert gradient(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16)) == [1.5, 1.5]
        assert gradient(lambda x: hvd.allreduce(x, op=hvd.Max)) == [2, 2]
        assert gradient(lambda x: sum(hvd.grouped_allreduce([x, 2 * x]))) == [4.5, 4.5]
        assert gradient(hvd.allgather) == [1.5, 1.5]
        uneven = gradient(lambda x: hvd.allgather(x[: hvd.rank() + 1]) * torch.tensor([2, 4, 6]))
        assert uneven == [[3, 0], [6, 9]][hvd.rank()]
        assert gradient(lambda x: hvd.broadcast(x, 0)) == [[1.5, 1.5], [0, 0]][hvd.rank()]
        assert gradient(hvd.alltoall) == [1, 2]
        assert gradient(lambda x: hvd.alltoall(x, [0, 1])[0]) == [2, 0]
        assert gradient(hvd.reducescatter) == [1, 2]
        assert gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum)) == [2, 4]
        leaf = torch.ones(2, requires_grad=True)
        assert hvd.allreduce_(leaf, op=hvd.Sum).tolist() == [2, 2]

    ranks(2, transport).run(body)


def test_collectives_work_in_compiled_code_and_inference_mode(ranks, transport):
    def body():
        def function(x):
            y = hvd.allreduce(x.sin(), op=hvd.Sum) + hvd.allgather(x).sum()
            return hvd.broadcast_(hvd.allreduce_(y.detach() * 2), 0) + y

        x = own(inputs((4,)))
        assert_close(torch.compile(function, backend="eager")(x), function(x))
        with torch.inference_mode():
            same(hvd.synchronize(hvd.allreduce_async_(torch.ones(4)[::2], op=hvd.Sum)), torch.full((2,), 3.0))

    ranks(3, transport).run(body)


def test_objects_of_any_type_and_size(ranks, transport):
    def body():
        rank = hvd.rank()
        sent = {"double": lambda x: 2 * x} if rank == 1 else None
        got = hvd.broadcast_object(sent, 1)
        assert got["double"](4) == 8 and (rank != 1 or got is sent)
        for size in (*range(225, 240), 10**6):  # around the longest pickle that goes with its length
            assert hvd.broadcast_object(bytes([rank]) * size, 2) == b"\2" * size
        return hvd.allgather_object([None, "x" * 10**6, {2}][rank])

    assert ranks(3, transport).run(body) == [[None, "x" * 10**6, {2}]] * 3


def test_a_joined_rank_adds_zeros_or_no_rows(ranks, transport):
    def body():
        rank, one = hvd.rank(), torch.ones(3, 2)
        for _ in range(2):
            if rank:
                same(hvd.allreduce(one.T, op=hvd.Sum), 2 * one.T)
                assert_close(hvd.allreduce_(one.clone()), one * 2 / 3)
                same(hvd.allgather(one), torch.ones(6, 2))
                same(hvd.broadcast(one * rank, 2), one * 2)
                same(hvd.alltoall(one), torch.ones(2, 2))
                same(hvd.reducescatter(one, op=hvd.Sum), 2 * one[:1])
                assert hvd.allgather_object(rank) == [1, 2]
                with pytest.raises(hvd.HorovodInternalError, match="rank 0 has joined"):
                    hvd.broadcast(one, 0)
                with pytest.raises(hvd.HorovodInternalError, match="disagree"):
                    hvd.allreduce(torch.ones(rank))
            if rank == 1:
                assert hvd.allreduce(torch.tensor(-1), op=hvd.Max) == 0
            assert hvd.join() == 1
        same(hvd.allreduce(one), one)

    ranks(3, transport).run(body)


def test_process_sets_overlap_and_run_side_by_side(ranks, transport):
    def body():
        rank = hvd.rank()
        low, high = hvd.add_process_set([1, 0]), hvd.add_process_set(hvd.ProcessSet([1, 2]))
        assert str(low) == "ProcessSet(process_set_id=1, ranks=[0, 1], mpi_comm=None)"
        rows = inputs((200_000,))
        for _ in range(5):
            mine = [each for each in (low, high, hvd.global_process_set) if each.included()]
            handles = [
                hvd.allreduce_async(own(rows), name="x", op=hvd.Sum, process_set=each) for each in mine
            ]
            for each, handle in zip(mine, handles, strict=True):
                same(hvd.synchronize(handle), rows[each.ranks].sum(0))
        if high.included():
            assert (high.rank(), hvd.broadcast(torch.tensor(rank), 2, process_set=high)) == (rank - 1, 2)
            for _ in range(10_000 if transport == "shm" else 100):  # fills the log, which rank 0 must read
                hvd.barrier(high)
        else:
            for mistake in (
                high.rank,
                lambda: hvd.barrier(high),
                lambda: hvd.broadcast(rows, 2, process_set=low),
            ):
                with pytest.raises(ValueError):
                    mistake()
        for ranks_ in ([0, 1], [0, 1, 2], [0, 0], [3]):
            with pytest.raises(ValueError):
                hvd.add_process_set(ranks_)
        assert hvd.remove_process_set(low) and not hvd.remove_process_set(low) and low.size() is None
        with pytest.raises(TypeError, match="not registered"):
            hvd.barrier(low)
        assert hvd.add_process_set(low).process_set_id == 1
        assert [*map(hvd.remove_process_set, (low, high, hvd.global_process_set))] == [True, True, False]

    ranks(3, transport).run(body)


def test_tied_tensors_in_one_call_are_reduced_once(ranks, transport):
    def body():
        first, second = torch.full((4,), 3.0 * hvd.rank()), torch.full((4,), 3.0 * hvd.rank())
        hvd.grouped_allreduce_(iter([first, first.detach()]), op=hvd.Sum)
        hvd.synchronize(hvd.grouped_allreduce_async_([second[:3], second[2:]], op=hvd.Sum))
        return first.tolist() + second.tolist()

    assert ranks(3, transport).run(body) == [[9] * 8] * 3


def test_a_lazily_negated_tensor_keeps_its_sign_when_repeated(ranks):
    def body():
        negated = [torch.tensor(1 + 2j * hvd.rank()).conj().imag for _ in range(2)]
        return [(hvd.allreduce(each).item(), hvd.allreduce_(each, op=hvd.Min).item()) for each in negated]

    assert ranks(3).run(body) == [[(-2, -4)] * 2] * 3


def test_a_process_set_can_be_pickled(ranks):
    def body():
        sets = [hvd.global_process_set, hvd.add_process_set([0, 2])]
        assert hvd.broadcast_object(sets) == sets
        hvd.remove_process_set(sets[1])
        assert hvd.broadcast_object(sets[1]).ranks == [0, 2]

    ranks(3).run(body)


def test_the_compiler_does_not_descend_into_calls(ranks):
    def body():
        weight = torch.zeros(1, requires_grad=True)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight]))
        state = hvd.elastic.TorchState(torch.nn.Linear(1, 1), torch.optim.SGD([weight]))

        def calls(x):
            state.sync()
            state.commit()
            hvd.barrier()
            hvd.allreduce(weight * x).sum().backward()
            optimizer.synchronize()
            return hvd.synchronize(hvd.allgather_async(hvd.broadcast_(x, 1))), hvd.allgather_object(1)

        torch.compiler.reset()
        rows, objects = torch.compile(calls, backend="eager")(torch.full((1,), float(hvd.rank())))
        files = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}
        assert files and not [file for file in files if "/rondel/runtime/" in file]
        return rows.tolist(), objects, weight.grad.item()

    assert ranks(3).run(body) == [([1, 1, 1], [1, 1, 1], 1)] * 3
