"""The cluster fixture keeps the promises that other tests rest on."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import link_bytes
from cluster import or_skip


def test_ssh_and_slurm_reach_every_host(cluster):
    assert cluster.run("node1", "ssh", "node3", "hostname", check=True).stdout == "node3\n"
    assert cluster.run("node1", "ssh", "10.77.0.2", "true").returncode == 255
    assert sorted(cluster.run("node2", "srun", "-N3", "hostname", check=True).stdout.split()) == [
        *cluster.hosts
    ]
    assert cluster.leftovers() == []


def test_leftovers_are_listed_and_signals_reach_the_command(cluster):
    command = cluster.start("node2", "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo; exec sleep 500")
    command.stdout.readline()
    command.send_signal(signal.SIGINT)
    command.communicate(timeout=30)
    assert command.returncode == -signal.SIGINT
    assert cluster.leftovers(wait=0.5) == ["node2: sleep 600"]
    cluster.sweep()
    assert cluster.leftovers() == []


def test_links_count_bytes_and_can_be_cut(cluster):
    def received():
        resent = link_bytes.resent(cluster.run("node1", "cat", "/proc/net/snmp", check=True).stdout)
        return cluster.traffic("node2")[0] - resent

    before = received()
    cluster.run("node1", "sh", "-c", "head -c 1000000 /dev/zero | ssh node2 wc -c", check=True)
    assert 1e6 < received() - before < 1.2e6
    with cluster.link_down("node2"):
        assert cluster.run("node1", "ssh", "-oConnectTimeout=1", "node2", "true").returncode == 255
    cluster.run("node1", "ssh", "node2", "true", check=True)


def test_a_shaped_link_is_no_faster_than_its_rate(cluster):
    script = """if True:
        import socket, time
        with socket.create_connection(("node2", 5000)) as sock:
            began = time.monotonic()
            sock.sendall(bytes(1_000_000))
            sock.shutdown(socket.SHUT_WR)
            print(int(sock.recv(99)), time.monotonic() - began)
    """
    sink = """if True:
        import socket
        server = socket.create_server(("", 5000))
        print(flush=True)
        with server.accept()[0] as sock:
            sock.sendall(b"%d" % len(sock.makefile("rb").read()))
    """
    with (
        or_skip(cluster.shaped("node1", rate="8mbit")),
        cluster.start("node2", "python", "-c", sink) as server,
    ):
        server.stdout.readline()
        count, seconds = cluster.run("node1", "python", "-c", script, check=True).stdout.split()
    # Load can only add time. The first 256 KiB pass at once, as tc's burst.
    assert int(count) == 1_000_000 and float(seconds) > (1_000_000 - (256 << 10)) * 8 / 8e6
    assert "tbf" not in cluster.run("node1", "tc", "qdisc", "show", check=True).stdout


def test_hosts_die_with_their_owner(cluster):
    program = (
        "import cluster, os\n"
        "hosts = cluster.Cluster(slurm=False).__enter__()\n"
        "print(hosts.directory, *(f'/proc/{pid}/root' for pid in hosts._first.values()), flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parent, **pipes) as owner:
        traces = [Path(name) for name in owner.stdout.readline().split()]
        assert len(traces) == 5 and all(path.exists() for path in traces)
        owner.kill()
    deadline = time.monotonic() + 30
    while any(path.exists() for path in traces):
        assert time.monotonic() < deadline
        time.sleep(0.05)
