import json
import random
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

import horovod.torch as hvd
from rondel.data import Loader, NpyDataset, split
from rondel.errors import MismatchError
from rondel.text.messages import say_once

both_ways = pytest.mark.parametrize("workers", [0, 2])


def epoch(loader, steps=None):
    return [batch.tolist() for batch in islice(loader, steps)]


def joined(ranks, steps=None):
    """The samples in the order of steps and ranks. All ranks must take as many steps."""
    return [n for step in zip(*(epoch(each, steps) for each in ranks), strict=True) for b in step for n in b]


def weighted(size, batch_size, **options):
    def sampler(rank):
        return WeightedRandomSampler([1] * 45 + [9] * 5, 5000, generator=torch.Generator().manual_seed(rank))

    return [
        Loader(range(50), batch_size, sampler=sampler(r), rank=r, world_size=size, **options)
        for r in range(size)
    ]


@both_ways
def test_ranks_share_one_weighted_order_and_resume_it_at_another_size(workers):
    before = torch.get_rng_state()
    (alone,) = weighted(1, 600)
    first, second = joined([alone]), joined([alone])
    assert first != second and len(first) == 5000 and 0.45 < np.mean(np.array(first) >= 45) < 0.55
    ranks = weighted(3, 200, num_workers=workers)
    next(iter(ranks[0]))
    assert joined(ranks) == first and len(ranks[0]) == 9 and joined(ranks, 7) == second[:4200]
    assert ranks[0].state_dict() == ranks[2].state_dict()
    for loader in (after := weighted(2, 50, seed=8)):
        loader.load_state_dict(json.loads(json.dumps(ranks[0].state_dict())))
    assert joined(after) == second[4200:] and torch.equal(before, torch.get_rng_state())


class Buckets:
    """Each batch has samples of one decade."""

    def __iter__(self):
        batches = [list(range(at, at + 5 + at // 10)) for at in range(0, 40, 10)]
        random.shuffle(batches)
        return iter(batches)

    def __len__(self):
        return 4


@both_ways
def test_a_batch_samplers_batches_are_dealt_out_and_a_short_last_step_repeats_nothing(workers):
    def three(**options):
        return [Loader(range(40), batch_sampler=Buckets(), rank=r, world_size=3, **options) for r in range(3)]

    batches = [batch for loader in three(num_workers=workers) for batch in epoch(loader)]
    assert len(batches) == 6 and all(len({n // 10 for n in batch}) == 1 for batch in batches)
    assert sorted(n for batch in batches for n in batch) == sorted(n for batch in Buckets() for n in batch)
    assert [(len(each), len(epoch(each))) for each in three(drop_last=True)] == [(1, 1)] * 3


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.parametrize("first", [None, 7])
def test_a_sampler_that_splits_by_rank_is_not_split_twice(batches, first):
    """The loader sets its epoch, unless the user's loop does."""
    for rank in range(2):
        ours, theirs = (DistributedSampler(range(20), 2, rank) for _ in range(2))
        options = (
            {"batch_sampler": BatchSampler(ours, 3, False)} if batches else {"sampler": ours, "batch_size": 3}
        )
        loader = Loader(range(20), rank=rank, world_size=2, **options)
        for number in range(3):
            theirs.set_epoch((first or 0) + number)
            if first:
                ours.set_epoch(first + number)
            assert epoch(loader) == epoch(DataLoader(range(20), 3, sampler=theirs)) and len(loader) == 4


def test_a_distributed_sampler_resumes_at_another_size():
    def ranks(size):
        samplers = [DistributedSampler(range(36), size, rank) for rank in range(size)]
        return [Loader(range(36), 3, sampler=each, rank=each.rank, world_size=size) for each in samplers]

    done = joined(before := ranks(2), 2)
    for loader in (after := ranks(3)):
        loader.load_state_dict(before[0].state_dict())
    assert sorted(done + joined(after)) == list(range(36))


@both_ways
def test_a_sampler_may_have_no_end_and_keys_of_any_kind(workers):
    keyed = Loader({("a", 1): 1, "b": 2}, 2, sampler=["b", ("a", 1), "b"], num_workers=workers)
    assert epoch(keyed) == [[2, 1], [2]]
    endless = Loader(range(10**9), 2, sampler=count(), num_workers=workers, rank=1, world_size=2)
    batches = iter(endless)
    assert epoch(batches, 2) == [[2, 3], [6, 7]]
    endless.close()
    assert epoch(batches, 2) == [[10, 11], [14, 15]]
    whole = Loader(torch.arange(5), None, sampler=BatchSampler(range(5), 3, False), num_workers=workers)
    assert epoch(whole) == [[0, 1, 2], [3, 4]]


def test_our_datasets_take_a_samplers_indices_and_a_sample_drawn_twice_is_augmented_twice(write):
    rows = NpyDataset(write.npy("a.npy", np.arange(10)))
    part = split(rows, 0.5)[0]
    assert epoch(Loader(part, 3, sampler=torch.tensor([4, 0, -1]))) == [[part[4], part[0], part[4]]]
    with pytest.raises(IndexError, match="the index 10, outside"):
        epoch(Loader(rows, sampler=[10]))
    rows.transform = lambda _: np.random.rand()
    draws = joined([Loader(rows, 4, sampler=[0] * 8)])
    assert len(set(draws)) == 8
    assert joined([Loader(rows, 2, sampler=[0] * 8, rank=r, world_size=2) for r in range(2)]) == draws


def test_resuming_under_another_order_is_not_silent(capsys):
    epoch(before := Loader(range(9), sampler=range(9)), 2)
    for order, warned in (range(9), False), (range(9)[::-1], True):
        (after := Loader(range(9), sampler=order)).load_state_dict(before.state_dict())
        assert len(epoch(after)) == 7 and ("may repeat or miss" in capsys.readouterr().err) == warned


def test_a_sampler_that_is_used_up_is_not_silent_and_one_cannot_be_replaced(capsys):
    say_once.cache_clear()
    loader = Loader(range(4), 4, sampler=iter(range(4)))
    assert epoch(loader) == [[0, 1, 2, 3]] and not capsys.readouterr().err
    assert epoch(loader) == [] and "gave no batch" in capsys.readouterr().err
    with pytest.raises(AttributeError):
        loader.sampler = range(4)


def test_a_version_2_state_means_what_it_always_did(capsys):
    case = json.loads(Path(__file__).with_name("loader_state_v2.json").read_text())["sampler"]
    loader = Loader(range(40), batch_sampler=Buckets())
    loader.load_state_dict(case["state"])
    assert epoch(loader) == case["next"] and not capsys.readouterr().err


def in_a_job():
    torch.manual_seed(hvd.rank())
    loader = Loader(range(30), 4, sampler=RandomSampler(range(30)))
    if hvd.rank() == 0:
        next(iter(loader))
    own = range(hvd.rank(), 30, 3)
    with pytest.raises(MismatchError, match="drew different orders"):
        epoch(Loader(range(30), 4, sampler=own))
    sampler = hvd.elastic.ElasticSampler(range(30))
    elastic = Loader(range(30), 4, sampler=sampler)
    done = epoch(elastic, 2)
    sampler.record_batch(0, 4), sampler.record_batch(1, 4)
    for each in sampler, elastic:
        each.load_state_dict(each.state_dict())
    return epoch(loader), epoch(Loader(range(30), 4, sampler=own, sharded=True)), done + epoch(elastic)


def test_ranks_of_a_job_get_each_sample_once_or_an_error(ranks):
    for batches in zip(*ranks(3).run(in_a_job), strict=True):
        assert sorted(n for rank in batches for batch in rank for n in batch) == list(range(30))
