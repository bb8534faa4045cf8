import random

import numpy as np
import pytest

from rondel.data.order import EpochPlan, keys, permute


def epoch_of(plan, position=0):
    steps = plan.steps(position)
    return [batch.tolist() for batch in plan.batches(3, steps)] if steps else []


def joined(length, total, size, shuffle, drop_last=False, position=0):
    """Each rank's batches, and each step's samples in rank order."""
    ranks = [
        epoch_of(EpochPlan(length, total // size, shuffle, 5, drop_last, r, size), position)
        for r in range(size)
    ]
    return ranks, [[i for rank in ranks if k < len(rank) for i in rank[k]] for k in range(len(ranks[0]))]


@pytest.mark.parametrize("length", [1, 2, 3, 1024, 1025, 2047, 2048, 2049, 4097, 65536, 99991])
def test_a_shuffle_is_a_permutation_and_the_same_one_item_at_a_time(length):
    order = permute(np.arange(length), length, keys(1, 2))
    assert np.array_equal(np.sort(order), np.arange(length))
    assert [permute(at, length, keys(1, 2)) for at in range(length)[:3000]] == order[:3000].tolist()


def test_a_trillion_samples_are_shuffled_without_listing_them():
    length = 10**12 + 7
    order = permute(np.arange(length - 10000, length), length, keys(0, 0))
    assert len(set(order.tolist())) == 10000 and order.min() >= 0 and order.max() < length
    assert np.histogram(order, 10, (0, length))[0].min() > 880
    assert permute(length - 1, length, keys(0, 0)) == order[-1]


@pytest.mark.parametrize("length", [5, 1100, 50000])
def test_every_pair_of_places_is_as_likely_as_any_other(length):
    pairs = np.array([permute(np.array([0, 1]), length, keys(0, epoch)) for epoch in range(2000)])
    counts = np.histogram2d(*pairs.T, 5, [(0, length)] * 2)[0]
    counts = counts[~np.eye(5, dtype=bool)] if length == 5 else counts
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 52  # chi-squared, p = 0.001


def test_batches_mix_data_that_is_sorted_by_class_as_well_as_a_true_shuffle():
    def spread(order):
        return [np.std(labels.reshape(-1, 100).mean(1)) for labels in (order // 1000, order % 128)]

    ours = spread(permute(np.arange(100000), 100000, keys(0, 0)))
    assert ours == pytest.approx(spread(np.random.default_rng(0).permutation(100000)), rel=0.1)


def test_the_order_keeps_its_promises_at_any_length_and_world_size():
    draw = random.Random(0)
    for _ in range(400):
        length = draw.choice([draw.randrange(40), draw.randrange(3000)])
        total, size = 12 * draw.randint(1, 4), draw.choice([1, 2, 3, 4, 6, 12])
        shuffle, drop_last = draw.random() < 0.5, draw.random() < 0.3
        position = draw.choice([0, draw.randint(0, length)])
        ranks, steps = joined(length, total, size, shuffle, drop_last, position)
        _, alone = joined(length, total, 1, shuffle, drop_last, position)
        whole = [index for step in joined(length, total, 1, shuffle)[1] for index in step]
        assert sorted(whole) == list(range(length))
        kept = (length - position) // total * total if drop_last else length
        assert [index for step in alone for index in step] == whole[position:][:kept]
        assert [list(dict.fromkeys(step)) for step in steps] == alone
        assert all(0 < len(batch) <= total // size for rank in ranks for batch in rank)
        if shuffle or drop_last:  # a sample repeats only to give a rank something for the last step
            assert len({len(rank) for rank in ranks}) == 1
            assert list(map(len, steps)) == [max(len(step), size) for step in alone]
        else:
            assert steps == alone
