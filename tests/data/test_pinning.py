import threading

import pytest
import torch

from rondel.data import Loader


def pinned_epochs():
    class Watched:
        def __init__(self, items):
            self.items, self.pinned = items, events.setdefault(items[0], threading.Event())

        def pin_memory(self):
            self.thread = threading.current_thread()
            self.pinned.set()
            return self

    events = {}
    loader = Loader(range(10), 2, False, world_size=1, pin_memory=True, collate_fn=Watched)
    for step, batch in enumerate(loader):
        assert batch.thread is not threading.current_thread()
        assert loader.state_dict()["position"] == 2 * step + 2 == batch.items[-1] + 1
        if 0 < step < 4:  # the next batch is pinned while this step runs
            assert events[2 * step + 2].wait(60)
    got = []
    with pytest.raises(ZeroDivisionError):
        got += Loader(
            range(6), 1, False, world_size=1, pin_memory=True, collate_fn=lambda items: 6 // (3 - items[0])
        )
    assert got == [2, 3, 6] and not [each for each in threading.enumerate() if "rondel-pin" in each.name]
    batches = list(Loader(torch.arange(9), 2, False, num_workers=1, world_size=1, pin_memory=True))
    return torch.cat(batches).tolist(), all(batch.is_pinned() for batch in batches)


def test_batches_are_pinned_in_a_thread_ahead_of_their_step(ranks):
    assert ranks(3, "nccl").run(pinned_epochs) == [(list(range(9)), True)] * 3
