import copy
import itertools
import json
import sys
from pathlib import Path

import pytest

from bootstrap import sysfs
from cluster import or_skip
from rondel.doctor import findings, links, printing

# What `rondel doctor --json` wrote, in format 1, for three healthy hosts.
HEALTHY = json.loads(Path(__file__).with_name("doctor-1.json").read_text())
PORT = {"name": "mlx5_0:1", "state": "ACTIVE", "link_layer": "InfiniBand", "gbits": 100, "errors": {}}
RONDEL = Path(sys.executable).with_name("rondel")
GPU = {"name": "A100", "uuid": "one", "bytes": 1}


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items() if key not in ("findings", "infiniband")}
    return shape(value[0]) if isinstance(value, list) and value else None


def drawn(change):
    report = copy.deepcopy(HEALTHY)
    for link in report["links"]:
        link.update({end: int(link[end][-1]) - 1 for end in ("from", "to")})
    change(report["hosts"], report["links"])
    return findings.diagnose(report)


def with_infiniband(hosts):
    for host in hosts:
        host.update(infiniband=[dict(PORT)], verbs_devices=1)
        for rank in host["ranks"]:
            rank["memlock_bytes"] = None
    return hosts


def slow(links, mbits, chosen):
    for link in links:
        if chosen(link["from"], link["to"]):
            link["mbits"] = mbits


def test_healthy_hosts_have_no_finding():
    assert drawn(lambda hosts, _: None) == drawn(lambda hosts, _: with_infiniband(hosts)) == []
    assert list(printing.lines(HEALTHY))[-1] == "No fault found."


@pytest.mark.parametrize(
    ("change", "level", "hosts", "words"),
    [
        (lambda h, _: h[1]["versions"].update(torch="2.8.0"), "fault", "2", "torch is 2.8.0, against"),
        (lambda h, _: h[0]["versions"].update(python="3.10.1"), "fault", "1", "Python is 3.10, against"),
        (lambda h, _: h[2].update(cpu="Xeon"), "warning", "3", "on node[1-2]"),
        (lambda h, _: h[2].update(native_core=False), "warning", "3", "compiler"),
        (lambda h, _: h[2].update(gpu_devices=4), "warning", "3", "torch sees none"),
        (lambda h, _: h[2]["ranks"][0].update(torch_error="ImportError: x"), "fault", "3", "ImportError: x"),
        (lambda h, _: h[1]["ranks"][0].update(cpus=[0], cores=1), "warning", "2", "--cpus-per-task"),
        (
            lambda h, _: [r.update(cuda_visible_devices=str(r["rank"])) for r in h[0]["ranks"]],
            "warning",
            "1",
            "--gpus-per-node",
        ),
        (
            lambda h, _: [r.update(gpus=[GPU]) for each in h for r in each["ranks"]],
            "warning",
            "1",
            "2 ranks share 1",
        ),
        (
            lambda h, _: with_infiniband(h)[1]["infiniband"][0].update(gbits=25),
            "fault",
            "2",
            "25 Gb/s, against 100",
        ),
        (
            lambda h, _: with_infiniband(h)[1]["infiniband"][0].update(state="DOWN"),
            "fault",
            "2",
            "no InfiniBand port",
        ),
        (lambda h, _: h[1].update(infiniband=[{**PORT, "state": "INIT"}]), "fault", "2", "subnet manager"),
        (lambda h, _: with_infiniband(h)[1].update(verbs_devices=0), "warning", "2", "/dev/infiniband"),
        (lambda h, _: with_infiniband(h)[0]["ranks"][1].update(memlock_bytes=65536), "fault", "1", "64 KiB"),
        (
            lambda _, k: slow(k, 900, lambda a, b: b == 1),
            "fault",
            "2",
            "node2 receives on enp5s0 at only 900 Mb/s",
        ),
        (lambda _, k: slow(k, 4000, lambda a, b: (a, b) == (0, 2)), "warning", "13", "from node1 to node3"),
        (lambda _, k: slow(k, 90, lambda a, b: True), "fault", "123", "all links are slow"),
        (
            lambda _, k: k[0].update(mbits=None, latency_us=None, error="timed out"),
            "fault",
            "12",
            "timed out",
        ),
        (lambda _, k: k[0].update(latency_us=5000), "warning", "12", "5000 µs"),
    ],
)
def test_one_defect_is_one_finding_that_singles_out_its_hosts(change, level, hosts, words):
    (found,) = drawn(change)
    assert (found.level, found.hosts) == (level, [f"node{number}" for number in hosts])
    assert words in found.problem + found.fix


def test_a_slow_host_stands_out_on_a_slow_network():
    def change(_, links):
        slow(links, 4000, lambda a, b: True)
        slow(links, 50, lambda a, b: a == 1)

    found = [(each.level, each.hosts) for each in drawn(change)]
    assert found == [("fault", ["node2"]), ("warning", ["node1", "node2", "node3"])]


@pytest.mark.parametrize("count", [2, 3, 7, 8, 9, 256])
def test_no_host_is_measured_twice_at_once_and_small_jobs_measure_all_pairs(count):
    turns = links.schedule(count)
    assert len(turns) <= 14 and all(len({*turn, *turn.values()}) == 2 * len(turn) for turn in turns)
    pairs = [pair for turn in turns for pair in turn.items()]
    assert len(set(pairs)) == len(pairs) >= count * min(count - 1, 6)
    assert count > 8 or set(pairs) == set(itertools.permutations(range(count), 2))


def test_a_slow_host_is_singled_out_and_fails_the_run(cluster, warm):
    with or_skip(cluster.shaped("node2", rate="50mbit")):
        done = cluster.run("node1", "srun", "-N3", *warm, RONDEL, "doctor", "--json")
    report = json.loads(done.stdout)
    assert shape(report) == shape(HEALTHY)
    assert done.returncode == 1 and not report["ok"] and report["transport"]
    assert [link["mbits"] < 80 for link in report["links"]] == [
        link["from"] == "node2" for link in report["links"]
    ]
    assert any(
        each["hosts"] == ["node2"] and "node2 sends on enp5s0" in each["problem"]
        for each in report["findings"]
    )


def test_each_ranks_own_limit_is_shown_and_matters_beside_infiniband(cluster, warm, tmp_path):
    sysfs.write_port(tmp_path)
    (tmp_path / "doctor.py").write_text(
        "import os, pathlib, resource, sys, rondel.cli, rondel.system.network\n"
        "resource.setrlimit(resource.RLIMIT_MEMLOCK, [65536 << int(os.environ['RANK'])] * 2)\n"
        "rondel.system.network._SYSFS = pathlib.Path.cwd()\n"
        "sys.exit(rondel.cli.main(['doctor']))"
    )
    done = cluster.run("node1", "rondel", "run", "-np", "2", *warm, "doctor.py", cwd=tmp_path)
    assert done.returncode == 1
    for words in (
        "locked memory 64 KiB",
        "locked memory 128 KiB",
        "mlx5_0:1: ACTIVE, InfiniBand, 100 Gb/s",
        "ulimit -l unlimited",
    ):
        assert words in done.stdout


def test_a_start_that_fails_is_a_fault_with_a_fix(cluster):
    done = cluster.run(
        "node1", "srun", "-N2", "rondel", "doctor", "--json", env={"GLOO_SOCKET_IFNAME": "ib9"}
    )
    (found,) = json.loads(done.stdout)["findings"]
    assert (
        done.returncode == 1
        and "no interface named ib9" in found["problem"]
        and "--network-interface" in found["fix"]
    )


def test_one_healthy_process_passes(cluster, warm):
    done = cluster.run("node1", *warm, RONDEL, "doctor")
    assert done.returncode == 0 and done.stdout.endswith("No fault found.\n"), done.stdout + done.stderr


@pytest.mark.parametrize(("used", "words"), [("IB", "on InfiniBand or RoCE"), ("Socket", "on sockets")])
def test_nccls_network_is_read_from_its_log_and_sockets_beside_infiniband_are_a_warning(used, words):
    from rondel.doctor import gpus

    log = f"a:7:7 [0] NCCL INFO NET/IB : No device found.\na:7:7 [0] NCCL INFO Using network {used}\n"
    report = copy.deepcopy(HEALTHY)
    with_infiniband(report["hosts"])
    trial = {**GPU, "index": 0, "nccl": True, "network": gpus.network(log), "busbw": {}, "error": None}
    report["cuda"] = [trial | {"rank": rank} for rank in range(report["size"])]
    assert words in "".join(printing.lines(report))
    warned = [each.hosts for each in findings.of_gpu_trial(report)]
    assert warned == [["node1", "node2", "node3"]] * (used == "Socket")
    report["cuda"][1]["error"] = "unhandled system error"
    assert next(findings.of_gpu_trial(report)).level == "fault"
