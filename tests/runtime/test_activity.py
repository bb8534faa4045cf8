"""What a rank says of itself, in a job of one rank."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import horovod.torch as hvd
from health.jobs import eventually
from rondel.runtime import job
from rondel.runtime.activity import Activity


@pytest.fixture(scope="module")
def engine():
    hvd.init()
    yield job.current.engine
    hvd.shutdown()


@pytest.mark.parametrize("allreduce", [hvd.allreduce, hvd.allreduce_])
def test_a_call_is_seen_inside_the_native_shortcut(engine, allreduce):
    def seen():
        card = activity.status(with_stack=True)
        return card["calls"] and card

    allreduce(torch.ones(1), name="loss")  # the shortcut serves from the second time on
    with ThreadPoolExecutor(1) as trainer, engine.lock:  # the lock holds the call up at its start
        activity = trainer.submit(Activity, engine).result()
        trainer.submit(allreduce, torch.ones(1), name="loss")
        card = eventually(seen, lambda: activity.status(with_stack=True))
    assert (card["state"], [call["call"] for call in card["calls"]]) == ("waiting", ['allreduce "loss"'])
    assert not any(file.endswith("engine.py") for file, _, _ in card["stack"])
