import sys
from pathlib import Path

import pytest

from bootstrap import sysfs
from rondel.bootstrap import banner, rendezvous
from rondel.system import network
from rondel.system.network import InfiniBandPort


def test_a_job_of_one_rank_prints_nothing(capsys):
    info = rendezvous.meet()
    banner.announce(info, "none", rdma=False)
    info.close()
    assert capsys.readouterr() == ("", "")


def test_ports_are_read_from_sysfs(tmp_path, monkeypatch):
    sysfs.write_port(tmp_path, **{"counters/symbol_error": "12"})
    sysfs.write_port(
        tmp_path, "mlx5_1", "ens1", state="1: DOWN", rate="2.5 Gb/sec (1X)", link_layer="Ethernet"
    )
    sysfs.write_port(tmp_path, "mlx5_2", "ib1", state="2: INIT")
    (tmp_path / "infiniband/mlx5_2/ports/1/rate").unlink()
    monkeypatch.setattr(network, "_SYSFS", tmp_path)
    assert network.infiniband_ports() == [
        InfiniBandPort("mlx5_0:1", "ACTIVE", "InfiniBand", 100, ["ib0"], {"symbol_error": 12}),
        InfiniBandPort("mlx5_1:1", "DOWN", "Ethernet", 2.5, ["ens1"], {}),
        InfiniBandPort("mlx5_2:1", "INIT", "InfiniBand", 0, ["ib1"], {}),
    ]


@pytest.mark.parametrize(
    ("hosts", "named", "words"),
    [
        ("node2,node3", "", ["carries CPU tensors over TCP (IPoIB), not RDMA", "mpi4py"]),
        ("node2,node3", "eth0,enp5s0", ["is active but unused", "TCP on enp5s0", "or name ib0"]),
        ("node1,node2", "", ["is active but unused", "IPoIB address set up on node1"]),
    ],
)
def test_an_unused_port_is_warned_of_once_with_its_fix(cluster, tmp_path, hosts, named, words):
    sysfs.write_port(tmp_path)
    rank = [*sysfs.shown_from(tmp_path), sys.executable, Path(__file__).with_name("meet.py"), "meet"]
    done = cluster.run(
        "node1", "srun", "-w", hosts, "-n3", *rank, env={"GLOO_SOCKET_IFNAME": named}, check=True
    )
    line, warning = done.stderr.splitlines()
    assert line.startswith("rondel: 3 ranks on 2 hosts")
    assert all(each in warning for each in ["warning: InfiniBand port mlx5_0:1 (100 Gb/s)", *words])
