"""Collectives show in torch.profiler."""

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd


def events(work):
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    return [(event.name, event.input_shapes) for event in profile.events() if "rondel" in event.name]


@pytest.mark.parametrize("transport", ["shm", "hosts"])
def test_each_allreduce_is_one_event_by_either_door(ranks, transport):
    def run():
        dist.init_process_group("rondel")
        found, tensor = [], torch.ones(2, 3)
        for call in dist.all_reduce, hvd.allreduce, hvd.allreduce_:
            for _ in range(3):  # so that it is cached
                call(tensor)
            found.append(events(lambda call=call: [call(tensor) for _ in range(5)]))
        dist.destroy_process_group()
        return found

    assert ranks(3, transport).run(run) == [[[("rondel:all_reduce", [[2, 3]])] * 5] * 3] * 3


def test_other_calls_show_with_their_own_shapes_while_one_rank_alone_is_profiled(ranks):
    def run():
        def calls():
            hvd.allgather(torch.ones(hvd.rank() + 4, 2))
            hvd.grouped_allreduce([torch.ones(2), torch.ones(7)])
            dist.all_reduce(total)
            dist.broadcast(torch.ones(8), 0, async_op=True).wait()
            dist.send(total, 1) if hvd.rank() == 0 else dist.recv(total, 0)

        dist.init_process_group("rondel")
        total = torch.ones(9)
        calls()
        found = calls() if hvd.rank() else events(calls)
        dist.destroy_process_group()
        return found, total[0].item()

    want = [("rondel:all_gather", [[4, 2]]), ("rondel:all_reduce", [[2], [7]]), ("rondel:all_reduce", [[9]])]
    want += [
        ("rondel:broadcast", [[8]]),
        ("rondel.wait", []),
        ("rondel:send/recv", [[9]]),
        ("rondel.wait", []),
    ]
    assert ranks(2, "shm").run(run) == [(want, 4), (None, 4)]


def test_the_optimizers_reduction_shows(ranks):
    def run():
        model = torch.nn.Linear(3, 2)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model.named_parameters())

        def step():
            optimizer.zero_grad()
            model(torch.ones(3)).sum().backward()
            optimizer.step()

        return [events(step) for _ in range(3)]

    for found in ranks(2, "shm").run(run)[0]:
        assert sorted(dict(found)["rondel:all_reduce"]) == [[2], [2, 3]], found
