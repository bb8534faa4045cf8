import io
import json
import os
import random
from contextlib import redirect_stderr
from itertools import count, islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

import horovod.torch as hvd
from rondel.data import Loader
from rondel.errors import MismatchError
from rondel.text.messages import say_once


class Stream(IterableDataset):
    def __init__(self, samples, by_worker=False, shuffled=False):
        self.samples, self.by_worker, self.shuffled = samples, by_worker, shuffled

    def __iter__(self):
        samples = random.sample(self.samples, len(self.samples)) if self.shuffled else self.samples
        info = get_worker_info()
        yield from islice(samples, info.id, None, info.num_workers) if info and self.by_worker else samples


class Continuing(Stream):
    """Goes on where it was, and starts again once it has ended."""

    at = reads = 0

    def __iter__(self):
        samples = list(super().__iter__())
        while self.at < len(samples):
            self.at, self.reads = self.at + 1, self.reads + 1
            yield samples[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Restarting(Continuing):
    """Starts again at each iteration, unless a state has been loaded."""

    loaded = 0

    def __iter__(self):
        start, self.loaded = self.loaded, 0
        for self.at, sample in enumerate(list(Stream.__iter__(self))[start:], start + 1):  # noqa: B020
            yield sample

    def load_state_dict(self, state):
        self.loaded = state["at"]


def epoch(loader, steps=None):
    return [batch.tolist() for batch in islice(loader, steps)]


def flat(ranks):
    assert len(set(map(len, ranks))) == 1  # as many steps on each
    return sorted(sample for batches in ranks for batch in batches for sample in batch)


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_alone_the_batches_are_those_of_dataloader():
    for length in range(9):
        for options in {"batch_size": 3}, {"batch_size": 3, "drop_last": True}, {"batch_size": None}:
            got, want = (
                kind(Stream(range(length)), **options) for kind in (Loader, torch.utils.data.DataLoader)
            )
            torch.testing.assert_close(list(got), list(want))
    assert epoch(Loader(Stream(count()), 2, rank=1, world_size=2), 2) == [[2, 3], [6, 7]]


def test_a_whole_stream_is_shared_out_and_resumes_at_any_world_size():
    draw = random.Random(0)
    for _ in range(60):
        kind, length, steps = (
            draw.choice([Stream, Continuing, Restarting]),
            draw.randint(4, 60),
            draw.randint(1, 6),
        )
        batch_size = draw.randint(2, 4)
        before, after = (
            [
                Loader(kind(range(length), shuffled=True), batch_size, rank=r, world_size=size)
                for r in range(size)
            ]
            for size in (draw.randint(1, 4), draw.choice([1, 1, 2]))
        )
        assert flat([epoch(each) for each in before]) == list(range(length))
        done = flat([epoch(each, steps) for each in before])
        assert before[0].state_dict() == before[-1].state_dict()
        for each in after:
            each.load_state_dict(saved(before[0].state_dict()))
        rest = flat([epoch(each) for each in after]) if before[0].epoch == 1 else []
        # Only a lone last sample must be repeated, for the second rank.
        assert sorted(done + rest[: length - len(done)]) == list(range(length)) and len(rest) <= max(
            length - len(done), 2
        )


@pytest.mark.parametrize("by_worker", [False, True])
def test_workers_repeat_no_sample_and_resume_at_another_count(by_worker):
    before, after = (Loader(Continuing(range(50), by_worker), 4, num_workers=count) for count in (3, 0))
    want, done = epoch(before), epoch(before, 4)
    after.load_state_dict(saved(before.state_dict()))
    assert done + epoch(after) == want and flat([want]) == list(range(50))
    assert flat([epoch(after)]) == list(range(50))


def test_what_a_stream_does_with_its_workers_number_is_found_out():
    def split(number):
        stream.samples = range(number, 20, 2)

    for start in split, lambda number: random.seed(get_worker_info().seed):
        stream = Stream(range(20))
        assert flat([epoch(Loader(stream, 3, num_workers=2, worker_init_fn=start))]) == list(range(20))
    late = ChainDataset([Stream(range(10)), Stream(range(10, 20), by_worker=True)])
    assert flat([epoch(Loader(late, 2, num_workers=2))]) == list(range(20))


def test_a_stream_that_shuffles_by_its_workers_seed_is_alike_on_all_ranks_and_new_each_epoch():
    class Seeded(IterableDataset):
        def __iter__(self):
            return iter(random.Random(get_worker_info().seed).sample(range(20), 20))

    ranks = [Loader(Seeded(), 5, num_workers=1, rank=rank, world_size=2) for rank in range(2)]
    first, second = (list(map(epoch, ranks)) for _ in range(2))
    assert flat(first) == flat(second) == list(range(20)) and first != second


def test_a_stream_with_a_state_reads_nothing_twice():
    before, after = Loader(Continuing(range(50)), 5), Loader(Continuing(range(50)), 5)
    epoch(before, 6)
    after.load_state_dict(before.state_dict())
    assert flat([epoch(after)]) == list(range(30, 50)) and after.dataset.reads == 20


@pytest.mark.parametrize("kind", [Continuing, Restarting])
def test_a_look_and_a_rollback_to_the_start_of_an_epoch_lose_nothing(kind):
    loader = Loader(kind(range(20)), 2)
    for _ in range(2):
        start = loader.state_dict()
        next(iter(loader))
        assert flat([epoch(loader, 3)]) == list(range(6))
        loader.load_state_dict(start)
        assert flat([epoch(loader)]) == list(range(20))


def test_skipping_through_a_stream_that_has_changed_is_not_silent(capsys):
    epoch(before := Loader(Stream(range(20)), 2), 3)
    for samples, warned in (range(20), False), (range(20)[::-1], True):
        (after := Loader(Stream(samples), 2)).load_state_dict(before.state_dict())
        assert len(epoch(after)) == 7 and ("may repeat or miss" in capsys.readouterr().err) == warned


def test_random_numbers_differ_by_worker_and_epoch_and_leave_the_loop_its_own():
    class Noise(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return (torch.rand(()) for _ in range(24 // (info.num_workers if info else 1)))

    before = torch.get_rng_state()
    for workers in 0, 2:
        loader = Loader(Noise(), 4, num_workers=workers)
        # Workers share a seed up to their first sample.
        assert len(set(flat([epoch(loader), epoch(loader)]))) == 48 - workers
    assert torch.equal(before, torch.get_rng_state())


def test_a_streams_error_reaches_the_loop_and_its_workers_end_with_the_loop():
    with pytest.raises(ZeroDivisionError):
        epoch(Loader(Stream(1 / n for n in range(9, -1, -1)), 2, num_workers=1))
    (worker,) = next(iter(Loader(Stream(os.getpid() for _ in count()), num_workers=1))).tolist()
    assert not os.path.exists(f"/proc/{worker}")


def test_a_version_2_state_means_what_it_always_did(capsys):
    case = json.loads(Path(__file__).with_name("loader_state_v2.json").read_text())["stream"]
    loader = Loader(Stream(range(30), by_worker=True, shuffled=True), 4)
    loader.load_state_dict(case["state"])
    assert epoch(loader) == case["next"] and not capsys.readouterr().err


def train(batches):
    """With a collective in each step, which a rank that stopped early would miss."""
    return [(hvd.allreduce(torch.ones(1), name="step"), batch.tolist())[1] for batch in batches]


def uneven():
    """Seeded cases. Each gives the samples in all, and this rank's batches before and after a resume."""
    draw, results = random.Random(0), []
    for case in range(16):
        lengths = [draw.choice([0, 3, draw.randint(3, 40)]) for _ in range(2)] + [draw.randint(3, 40)]
        draw.shuffle(lengths)
        start, kind = sum(lengths[: hvd.rank()]), draw.choice([Stream, Continuing])
        options = {"batch_size": draw.randint(2, 5), "num_workers": 2 * (case < 2), "sharded": True}
        before, after = (
            Loader(kind(range(start, start + lengths[hvd.rank()]), True), **options) for _ in range(2)
        )
        done = train(islice(before, draw.randint(1, 5)))
        after.load_state_dict(saved(hvd.broadcast_object(before.state_dict())))
        full = Loader(kind(range(start, start + lengths[hvd.rank()])), 4, drop_last=True, sharded=True)
        results.append((sum(lengths), done + (train(after) if after.epoch == 0 else []), train(full)))
    return results


def test_uneven_shards_give_each_sample_once_in_as_many_steps_on_each_rank(ranks):
    for case in zip(*ranks(3).run(uneven), strict=True):
        (total, *_), batches, full = zip(*case, strict=True)
        assert flat(batches) == list(range(total))
        assert len(set(flat(full))) == total // 12 * 12 == 12 * len(full[0])


def found_out():
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(random.Random().sample(range(50), 50))

    with pytest.raises(ValueError, match="unseeded shuffle"):
        epoch(Loader(Unseeded(), 4))
    random.seed(hvd.rank())
    own = range(hvd.rank(), 50, 3)
    streams = Stream(range(50), shuffled=True), Continuing(own), Stream(iter(own))
    return [train(Loader(stream, 4)) for stream in streams]


def test_the_loader_finds_out_whether_a_stream_splits_itself_by_rank(ranks):
    for batches in zip(*ranks(3).run(found_out), strict=True):
        assert flat(batches) == list(range(50))


def diverging():
    said = []
    for common in 0, 9, 87, 90:  # the samples before the ranks' orders part
        say_once.cache_clear()
        with redirect_stderr(text := io.StringIO()):
            rest = [(n + hvd.rank()) % (90 - common) + common for n in range(90 - common)]
            epoch(Loader(Continuing([*range(common), *rest]), 2, sharded=False))
        said.append("the ranks' streams differ" in text.getvalue())
    return said


def test_whole_streams_that_differ_between_ranks_are_not_shared_out_in_silence(ranks):
    assert ranks(3).run(diverging) == [[True, True, True, False]] * 3


def looked_alone():
    loader = Loader(Stream(range(hvd.rank(), 50, 3)), 2, sharded=True)
    if hvd.rank() == 0:
        next(iter(loader))
    with pytest.raises(MismatchError, match=r"different steps of a Loader's stream: \[0, 1, 1\]"):
        epoch(loader)


def test_a_look_by_one_rank_at_a_sharded_stream_is_an_error(ranks):
    ranks(3).run(looked_alone)


def rolled_back():
    loader = Loader(Continuing(range(100 * hvd.rank(), 100 * hvd.rank() + 10 + 10 * hvd.rank())), 2)
    state = hvd.elastic.TorchState(loader=loader)
    batches = iter(loader)
    done = train(islice(batches, 4))
    state.commit()
    train(islice(batches, 3))
    state.restore(), state.sync()
    return done + train(loader), state.loader.state_dict()


def test_a_torch_state_gives_each_rank_its_own_place_back(ranks):
    batches, states = zip(*ranks(3).run(rolled_back), strict=True)
    assert flat(batches) == [*range(10), *range(100, 120), *range(200, 230)] and states[0] == states[2]


def test_a_sharded_state_is_never_another_ranks_and_restarts_its_epoch_at_another_size(capsys):
    def loader(rank, size):
        return Loader(Stream(range(rank, 24, size)), 2, sharded=True, rank=rank, world_size=size)

    epoch(before := loader(0, 2), 2)
    (other := loader(1, 2)).load_state_dict(before.state_dict())
    with pytest.raises(ValueError, match="not rank 1's"):
        epoch(other)
    (resized := loader(0, 3)).load_state_dict(before.state_dict())
    assert flat([epoch(resized)]) == list(range(0, 24, 3)) and "starts again" in capsys.readouterr().err
