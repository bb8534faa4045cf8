import json
import random

import pytest

from rondel.net import summary


def test_any_values_come_back():
    dice = random.Random(0)
    for _ in range(500):
        indices = dice.sample(range(40), dice.randrange(40))
        values = {index: dice.choice([None, 0, False, 1.5, "a", [0], {"b": 1}]) for index in indices}
        got = summary.unpack(json.loads(json.dumps(summary.pack(values))))
        assert {at: repr(each) for at, each in got.items()} == {at: repr(each) for at, each in values.items()}


@pytest.mark.parametrize(
    "host_of", [lambda rank: rank // 8, lambda rank: rank % 128], ids=["block", "cyclic"]
)
def test_the_ranks_of_a_host_are_one_range(host_of):
    packed = summary.pack({rank: host_of(rank) for rank in range(1024)})
    assert [len(spans) for _, spans in packed] == [1] * 128
