"""Which of a host's addresses is tried first."""

import ipaddress

import pytest

from rondel.net import probe
from rondel.system import network


def host(*descriptions):
    found = []
    for name, address, mbits in map(str.split, descriptions):
        parsed = ipaddress.ip_interface(address)
        kind = network._kind(name)
        found.append(network.Interface(name, str(parsed.ip), str(parsed.network), kind, int(mbits), 1500))
    return network.usable(found)


def alike(*descriptions):
    return [host(*(text.replace("N", number) for text in descriptions)) for number in "12"]


@pytest.mark.parametrize(
    ("offers", "want"),
    [
        (alike("slow 10.0.0.N/24 1000", "fast 10.1.0.N/24 25000"), "fast"),
        (alike("fast 10.1.0.N/24 100000", "ib0 10.2.0.N/24 56000"), "ib0"),
        (alike("docker0 172.1N.0.1/16 100000", "slow 10.0.0.N/24 1000"), "slow"),
        (alike("mybridge 172.17.0.1/16 100000", "slow 10.0.0.N/24 1000"), "slow"),
        (alike("tunnel 10.9.N.1/24 10000", "slow 10.0.0.N/24 1000"), "slow"),
        (alike("routed 10.0.N.1/32 0"), "routed"),
        (alike("six fd00::N/64 1000", "four 10.0.0.N/24 1000"), "four"),
        (alike("ib0 fd00::N/64 1000", "four 10.0.0.N/24 1000"), "ib0"),
        ([host("ib0 10.2.0.1/24 56000", "slow 10.0.0.1/24 1000"), host("slow 10.0.0.2/24 1000")], "slow"),
        ([host("four 10.0.0.1/24 9000", "six fd00::1/64 1000"), host("six fd00::2/64 1000")], "six"),
        (
            [
                host("a 10.0.0.1/24 9000", "b 10.1.0.1/24 1000"),
                host("a 10.0.0.2/24 100", "b 10.1.0.2/24 1000"),
            ],
            "b",
        ),
    ],
)
def test_all_hosts_start_with_the_most_promising_network(offers, want):
    assert [each.name for each in probe.choose(offers)] == [want, want]


def test_a_dropped_subnet_gives_way_to_the_next_and_then_to_none():
    offers = alike("slow 10.0.0.N/24 1000", "ib0 10.2.0.N/24 56000")
    assert [each.address for each in probe.choose(offers, {"10.2.0.0/24"})] == ["10.0.0.1", "10.0.0.2"]
    assert probe.choose(offers, {"10.2.0.0/24", "10.0.0.0/24"}) is None
