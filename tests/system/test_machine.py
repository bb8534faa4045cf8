import math
import random

import pytest

from rondel.system import machine


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_ranks_get_whole_cores_of_one_numa_node(tmp_path):
    system = "sys/devices/system"  # two sockets with interleaved numbers, and two threads a core
    files = {f"{system}/node/node{n}/cpulist": ",".join(map(str, range(n, 16, 2))) for n in (0, 1)}
    files |= {f"{system}/cpu/cpu{c}/topology/thread_siblings_list": f"{c % 8},{c % 8 + 8}" for c in range(16)}
    nodes = machine.numa_nodes(range(16), lay_out(tmp_path, files))
    cpus = [[0, 2, 8, 10], [4, 6, 12, 14], [1, 3, 9, 11], [5, 7, 13, 15]]
    assert machine.share(nodes, 4) == [(each, 2) for each in cpus]
    assert machine.share(nodes, 1) == [(list(range(16)), 8)]
    assert machine.share(nodes, 9) == [(list(range(16)), 1)] * 9
    assert [share.threads for share in machine.share(nodes, 2, quota=5.5)] == [2, 2]
    assert machine.numa_nodes({0, 1, 9}, tmp_path) == [[(0,)], [(1, 9)]]


def test_with_no_topology_each_cpu_is_a_core(tmp_path):
    assert machine.numa_nodes({2, 3}, tmp_path) == [[(2,), (3,)]]


def test_shares_never_overlap_and_no_rank_gets_less_than_an_even_part():
    rng = random.Random(0)
    for _ in range(500):
        numbers = iter(range(1000))
        nodes = [[(next(numbers),) for _ in range(rng.randint(1, 12))] for _ in range(rng.randint(1, 4))]
        total = sum(map(len, nodes))
        shares = machine.share(nodes, ranks := rng.randint(1, total))
        taken = [cpu for share in shares for cpu in share.cpus]
        assert len(shares) == ranks and len(taken) == len(set(taken))
        assert all(len(share.cpus) >= share.threads == total // ranks for share in shares)


@pytest.mark.parametrize(
    ("groups", "files", "quota", "kills"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5, 0),
        ("0::/job", {"job/memory.events": "oom 4\noom_kill 2\noom_group_kill 0"}, math.inf, 2),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 50000}, 2, 0),
        ("4:memory:/j", {"memory/j/memory.oom_control": "oom_kill_disable 0\noom_kill 1"}, math.inf, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, math.inf, 0),
    ],
)
def test_limits_are_read_from_both_versions_of_cgroups(tmp_path, groups, files, quota, kills):
    lay_out(tmp_path / "sys/fs/cgroup", files)
    lay_out(tmp_path, {"proc/self/cgroup": groups, "proc/vmstat": "pgfault 1\noom_kill 7"})
    assert (machine.cpu_quota(tmp_path), machine.oom_kills(tmp_path)) == (quota, (kills, 7))
