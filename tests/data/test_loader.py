import copy
import inspect
import json
import random
import types
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from random import randint

import numpy as np
import pydantic
import pytest
import torch
from numpy.random import rand
from torch.utils.data import ConcatDataset, DataLoader

from rondel.bootstrap import placement
from rondel.data import Loader, NpyDataset, split

both_ways = pytest.mark.parametrize("workers", [0, 2])


def epoch(loader, steps=None):
    return [batch.tolist() for batch in islice(loader, steps)]


def flat(*epochs):
    return [index for batches in epochs for batch in batches for index in batch]


def test_evaluation_counts_each_sample_once():
    for batch_size in 1, 4, 10, 32:
        ranks = [Loader(range(21), batch_size, shuffle=False, rank=rank, world_size=2) for rank in range(2)]
        assert sorted(flat(*map(epoch, ranks))) == list(range(21))
        assert [len(epoch(loader)) for loader in ranks] == list(map(len, ranks))
        assert ranks[0].state_dict() == ranks[1].state_dict()


@both_ways
def test_each_epoch_has_a_new_order_that_ranks_agree_on_and_set_epoch_wins(workers):
    ranks = [Loader(range(30), 4, num_workers=workers, rank=rank, world_size=2) for rank in range(2)]
    epochs = [flat(*map(epoch, ranks)) for _ in range(3)]
    assert all(sorted(each) == list(range(30)) for each in epochs) and len(set(map(tuple, epochs))) == 3
    for number in 1, 1, 0:
        for loader in ranks:
            loader.set_epoch(number)
        assert flat(*map(epoch, ranks)) == epochs[number]
    assert flat(*map(epoch, ranks)) == epochs[1]
    assert epoch(Loader(range(30), 4, seed=1)) != epoch(Loader(range(30), 4))


@both_ways
def test_leaving_a_loop_early_ends_its_epoch_but_one_first_look_does_not(workers):
    plain, loader = Loader(range(30), 4), Loader(range(30), 4, num_workers=workers)
    next(iter(loader))
    for steps in 3, 1, None, 8, None:
        assert epoch(loader, steps) == epoch(plain)[:steps]


def test_long_epochs_match_the_order_across_blocks_of_steps():
    loader = Loader(split(range(50000))[0], 1000)
    epochs = [flat(epoch(loader)) for _ in range(2)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) and len(set(epochs[0])) == 45000
    assert flat(epoch(Loader(loader.dataset, 20000))) == epochs[0]


@both_ways
@pytest.mark.parametrize(("size", "batch_size"), [(2, 3), (3, 2), (1, 6), (5, 1)])
def test_a_state_resumes_mid_epoch_at_any_world_size(workers, size, batch_size):
    whole = Loader(range(54), 6, seed=7)
    _, second, third = (flat(epoch(whole)) for _ in range(3))
    before = [Loader(range(54), 3, seed=7, num_workers=workers, rank=rank, world_size=2) for rank in range(2)]
    for loader in before:
        epoch(loader), epoch(loader, 4)
    assert before[0].state_dict() == before[1].state_dict()
    after = [Loader(range(54), batch_size, rank=rank, world_size=size) for rank in range(size)]
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
        loader.set_epoch(1)
    assert [index for step in zip(*map(epoch, after), strict=True) for index in flat(step)] == second[24:]
    assert flat(next(zip(*map(epoch, after), strict=True))) == third[: size * batch_size]


@both_ways
def test_a_restore_goes_back_while_the_old_iterator_lives_and_the_job_shrinks(workers, monkeypatch):
    want = flat(epoch(Loader(range(40), 4)))
    monkeypatch.setattr(placement, "joined", placement.Placement("rondel", 1, 2, 2))
    loader = Loader(range(40), 2, num_workers=workers)
    old = iter(loader)
    assert next(old).tolist() == want[2:4]
    loader.load_state_dict(state := loader.state_dict())
    assert next(old).tolist() == want[6:8]
    loader.load_state_dict(state)
    monkeypatch.setattr(placement, "joined", placement.Placement("rondel", 0, 1, 1))
    new = iter(loader)
    assert next(new).tolist() == want[4:6]
    with pytest.raises(RuntimeError, match="This iteration is over"):
        next(old)
    assert flat(epoch(new)) == want[6:]


def test_a_state_saved_at_the_last_batch_repeats_nothing():
    loader, resumed = Loader(range(10), 4), Loader(range(10), 4)
    states = [loader.state_dict() for _ in loader]
    resumed.load_state_dict(states[-1])
    assert (resumed.epoch, epoch(resumed), resumed.epoch) == (0, [], 1)
    assert epoch(copy.deepcopy(resumed)) == epoch(loader)


@pytest.mark.parametrize("case", json.loads((Path(__file__).parent / "loader_state_v1.json").read_text()))
def test_a_version_1_state_and_split_mean_what_they_always_did(case):
    dataset = range(case["state"]["length"])
    loader = Loader(dataset, 6)
    loader.load_state_dict(case["state"])
    assert loader.state_dict() == case["state"] and epoch(loader, 1) == [case["next"]]
    assert split(dataset, 0.5, seed=case["state"]["seed"])[1].indices[:6] == case["validation"]


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"length": 9}, {"shuffle": False}, {"position": 11}, {"epoch": -1}, {"seed": "0"}],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change):
    loader = Loader(range(10), 2)
    epoch(loader, 2)
    state = loader.state_dict()
    with pytest.raises(ValueError, match=next(iter(change))):
        loader.load_state_dict(state | change)
    assert loader.state_dict() == state


def test_the_rank_comes_from_the_launcher_unless_it_is_given(monkeypatch):
    assert len(alone := Loader(range(6), 2)) == 3
    for name, value in {"RANK": 2, "WORLD_SIZE": 3, "LOCAL_RANK": 2, "TORCHELASTIC_RUN_ID": "none"}.items():
        monkeypatch.setenv(name, str(value))
    assert epoch(Loader(range(6), 2, shuffle=False)) == [[4, 5]]
    assert epoch(Loader(range(6), 2, shuffle=False, rank=1)) == [[2, 3]]
    assert len(Loader(range(6), 2, world_size=1)) == 3 and len(copy.copy(alone)) == 1
    with pytest.raises(ValueError, match="Pass rank too"):
        len(Loader(range(6), world_size=2))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.0},
        {"num_workers": -1},
        {"seed": None},
        {"shuffle": "block"},
        {"timeout": -1},
        {"prefetch_factor": 0},
        {"sharded": True},
        {"window": 8},
        {"block_size": 0, "shuffle": "blocks"},
        {"window": 32769, "shuffle": "blocks"},
        {"sampler": [0], "batch_sampler": [[0]]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"rank": 2, "world_size": 2},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Loader(range(4), **options)


def test_what_is_no_dataset_is_refused():
    with pytest.raises(TypeError, match="map-style"):
        Loader(iter(range(4)))


@both_ways
@pytest.mark.parametrize(("batch_size", "steps"), [(5, None), (50, None), (5, 3)])
def test_rank_0_alone_may_look_at_a_batch_before_each_epoch(workers, batch_size, steps):
    def pair():
        return [Loader(range(100), batch_size, num_workers=workers, rank=r, world_size=2) for r in range(2)]

    ranks, plain = pair(), pair()
    for _ in range(3):
        next(iter(ranks[0]))
        got = [epoch(loader, steps) for loader in ranks]
        assert got == [epoch(loader, steps) for loader in plain]
        assert steps or sorted(flat(*got)) == list(range(100))


def test_looks_in_a_row_give_new_batches_and_a_rank_is_warned_of_the_drift(capsys):
    loader = Loader(range(100), 5, rank=6, world_size=7)
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(5)}) == 4
    epoch(loader)
    assert "rank 6 took single batches" in capsys.readouterr().err


def test_every_argument_of_dataloader_is_taken_in_its_place():
    ours, theirs = (inspect.signature(kind).parameters for kind in (Loader, DataLoader))
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all(ours[name].kind == each.kind for name, each in theirs.items())
    options = {"prefetch_factor": 5, "persistent_workers": True, "multiprocessing_context": "fork"}
    got = Loader(range(7), 3, False, None, None, 1, timeout=100, in_order=False, **options)
    assert epoch(got) == [[0, 1, 2], [3, 4, 5], [6]]


@both_ways
def test_batches_are_those_of_dataloader(workers):
    class Batched(list):
        def __getitems__(self, indices):
            return [(self[index], len(indices)) for index in indices]

    items = [{"x": np.full(3, i), "pair": (i / 2, torch.tensor(i))} for i in range(7)]
    for dataset, options in (
        (items, {"drop_last": True}),
        (ConcatDataset([items, items]), {"collate_fn": len}),
        (Batched(range(7)), {}),
        ([], {}),
        (items, {"batch_size": None}),
    ):
        options = {"batch_size": 3} | options
        got = Loader(dataset, shuffle=False, num_workers=workers, pin_memory=True, **options)
        torch.testing.assert_close(list(got), list(DataLoader(dataset, **options)))


class Noise:
    def __init__(self):
        self.own = np.random.default_rng(0), random.Random(0), torch.Generator()

    def __call__(self, index):
        draws = [np.random.rand(), random.random(), torch.rand((), dtype=torch.float64)]
        # A generator that only a few samples touch is the hard case.
        draws += [self.own[0].random(), torch.rand((), generator=self.own[2])] if index > 20 else []
        return int(index), [*map(float, draws), self.own[1].random()]


class Noisy:
    def __init__(self):
        self.noise = Noise()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.noise(index)


@pytest.mark.parametrize("own", [True, False])
def test_draws_differ_by_sample_and_epoch_and_repeat_at_any_worker_count_and_world_size(write, own):
    def draws(size, **options):
        dataset = Noisy() if own else NpyDataset(write.npy("a.npy", np.arange(24)), Noise())
        ranks = [Loader(dataset, 3, collate_fn=list, rank=r, world_size=size, **options) for r in range(size)]
        return [dict(flat(*ranks)) for _ in range(2)]

    want = draws(1)
    numbers = [number for each in want + draws(1, seed=1) for values in each.values() for number in values]
    assert len(set(numbers)) == len(numbers) == 4 * (24 * 4 + 3 * 2)
    assert draws(2, num_workers=2) == draws(3) == want


RNG = np.random.default_rng(0)
HELPERS = types.ModuleType("helpers")
HELPERS.rng = np.random.RandomState(0)


def jitter(rng=None):
    return sum((rng or RNG).random() for _ in range(2))


def closure(rng):
    return lambda _: rng.random()


class Shared:
    rng = random.Random(0)

    def draw(self, _):
        return self.rng.random()


@pytest.mark.parametrize(
    "transform",
    [
        lambda _: jitter(),
        lambda _: HELPERS.rng.rand(),
        lambda _: randint(0, 1 << 50),
        closure(np.random.default_rng(0)),
        partial(lambda rng, _: jitter(rng), np.random.default_rng(0)),
        Shared().draw,
    ],
    ids=["global", "in a module", "imported", "closure", "partial", "of a class"],
)
def test_a_generator_that_a_transform_only_names_is_seeded_too(write, transform):
    dataset = NpyDataset(write.npy("a.npy", np.arange(8)), transform)
    alone, forked = Loader(dataset, 2), Loader(dataset, 2, num_workers=2)
    draws = flat(epoch(alone), epoch(alone))
    assert len(set(draws)) == 16 and flat(epoch(forked), epoch(forked)) == draws


class Settings(pydantic.BaseModel, arbitrary_types_allowed=True):
    field: np.random.Generator
    _private: random.Random = pydantic.PrivateAttr(default_factory=random.Random)

    def __call__(self, _):
        return self.field.random() + self._private.random()


@dataclass(slots=True)
class Slotted:
    rng: torch.Generator

    def __call__(self, _):
        return torch.rand((), generator=self.rng, dtype=torch.float64)


@pytest.mark.parametrize(
    "transform",
    [
        Settings(field=np.random.default_rng()),
        Slotted(torch.Generator()),
        partial(lambda held, _: held["rng"].random(), OrderedDict(rng=random.Random())),
    ],
    ids=["pydantic", "slots", "OrderedDict"],
)
def test_any_kind_of_attribute_is_seeded(write, transform):
    dataset = NpyDataset(write.npy("a.npy", np.arange(8)), transform)
    alone, one, two = (flat(epoch(Loader(dataset, 2, num_workers=workers))) for workers in range(3))
    assert len(set(alone)) == 8 and alone == one == two


def test_looking_for_generators_runs_none_of_the_users_code():
    calls = []

    def spy(*_):
        calls.append(1)

    hooks = dict.fromkeys(
        ["__getattribute__", "__getattr__", "__eq__", "__hash__", "__len__", "__iter__"], spy
    )
    meta = type("Meta", (type,), hooks | {"__mro__": property(spy), "__module__": property(spy)})
    members = hooks | {"__dict__": property(spy), "__class__": property(spy), "lazy": property(spy)}
    dataset = Noisy()
    dataset.spies = [meta("Spy", bases, members)() for bases in [(), (list,), (dict,)]]
    calls.clear()
    assert len(list(Loader(dataset, 4, collate_fn=list))) == 6 and not calls


class Compose:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, item):
        return sum(step(item) for step in self.steps)


SECOND_RNG = random.Random(0)


def first_draws(path):
    rows = partial(NpyDataset, path)
    held = Compose(Shared().draw, partial(lambda rng, _: rng.rand(), np.random.RandomState()))
    for dataset in (
        rows(lambda _: random.random() + np.random.rand() + torch.rand(()).item()),
        rows(lambda _: SECOND_RNG.random() - jitter()),
        rows(closure(np.random.default_rng())),
        split(rows(held), 0.5)[0],
        ConcatDataset([rows(lambda _: HELPERS.rng.rand()), rows(held)]),
        rows(Compose(closure(np.random.default_rng()), closure(random.Random()))),
        rows(partial(lambda unused, _: jitter(), Slotted(torch.Generator()))),
        rows(lambda _: rand() + randint(0, 9) + RNG.random()),
    ):
        yield next(iter(Loader(dataset, 2))).tolist()


def test_draws_are_those_of_the_first_release(write):
    want = json.loads(Path(__file__).with_name("draws_v1.json").read_text())
    assert list(first_draws(write.npy("a.npy", np.arange(8)))) == want


def test_a_closures_generators_are_seeded_and_leave_the_loop_its_numbers():
    first, second = np.random.default_rng(0), torch.Generator()
    dataset = Noisy()
    dataset.noise = lambda index: first.random() if index > 20 else 0.0
    alone, forked = (flat(epoch(Loader(dataset, 4, num_workers=workers))) for workers in (0, 2))
    assert alone == forked and len(set(alone)) == 4
    assert first.random() == np.random.default_rng(0).random()
    dataset.noise = lambda _: first.random() + torch.rand((), generator=second).item()
    alone, forked = (flat(epoch(Loader(dataset, 4, num_workers=workers))) for workers in (0, 2))
    assert alone == forked and len(set(alone)) == 24


def test_a_sample_is_read_once():
    reads, dataset = [], Noisy()
    dataset.noise = lambda index: reads.append(index) or np.random.rand()
    list(Loader(dataset, 4, shuffle=False))
    assert reads == list(range(24))


def test_draws_in_collate_fn_differ_by_batch_and_repeat():
    def run(workers):
        loader = Loader(range(8), 2, collate_fn=lambda _: np.random.rand(), num_workers=workers)
        return [*loader, *loader]

    assert run(0) == run(2) and len(set(run(0))) == 8


def test_loading_leaves_the_training_loop_its_own_random_numbers():
    def after(work):
        random.seed(0), np.random.seed(0), torch.manual_seed(0), np.random.randn()
        work()
        return random.random(), np.random.randn(), torch.rand(())

    assert after(lambda: list(Loader(Noisy(), 4, collate_fn=list))) == after(list)
