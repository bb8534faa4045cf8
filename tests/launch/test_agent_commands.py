"""Jobs on several hosts, through real ssh, srun and mpirun."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import rondel
from cluster import Cluster, or_skip
from launch.conftest import ODD, reports
from rondel.launch import agent_commands, master_addr, mpi

RUN = (sys.executable, "-m", "rondel", "run")
# Each rank reports itself, after meeting rank 0 at MASTER_ADDR as plain torch.distributed would.
REPORT = """
    import socket
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0:
        server = socket.create_server(address, family=socket.getaddrinfo(*address)[0][0])
    meet()
    socket.create_connection(address, 20)
    meet("again")
    me = {"host": socket.gethostname(), "python": sys.executable, "cwd": os.getcwd(), "argv": sys.argv[1:]}
    print(json.dumps({**os.environ, **me}))
"""
HOLD = "breed(); print('up'); time.sleep(600)"
needs_mpi = pytest.mark.skipif(bool(mpi.missing()), reason="needs mpirun and mpi4py")


def column(ranks, name):
    return [rank.get(name) for rank in ranks]


def batch(cluster, directory, options, line):
    """Run a line as a batch job. Its output ends with it, which is sooner than sbatch --wait sees."""
    os.mkfifo(directory / "out")
    wrap = f"exec >out 2>&1; {line}"
    cluster.run("node1", "sbatch", *options.split(), "--wrap", wrap, cwd=directory, check=True)
    return open(directory / "out")


def test_the_lines_that_start_an_agent(monkeypatch):
    monkeypatch.setattr(agent_commands, "python", lambda module: ["/my env/python", module])
    monkeypatch.setattr(agent_commands, "host_key_options", lambda host, options: [])
    monkeypatch.setenv("LD_LIBRARY_PATH", "/a b")
    assert agent_commands.ssh("me@n1", agent_commands.ssh_options(22, "key")) == [
        *"ssh -T -o BatchMode=yes -p 22 -i key -- me@n1".split(),  # noqa: SIM905
        "exec env 'LD_LIBRARY_PATH=/a b' '/my env/python' agent",
    ]
    assert " ".join(agent_commands.srun("n1")) == (
        "srun --nodes=1 --ntasks=1 --nodelist=n1 --overlap --whole --cpu-bind=none --mpi=none --export=ALL "
        "--chdir=/ --job-name=rondel /my env/python agent"
    )


def test_remote_ranks_get_this_python_directory_arguments_and_variables(cluster, script, tmp_path):
    env = {f"odd name.{at}": value for at, value in enumerate(ODD)}
    (cwd := tmp_path / "it's a $dir").mkdir()
    log = cluster.directory / "node2.log"
    logins = log.read_text().count("Accepted publickey")
    line = "-np", 4, "-H10.77.0.1:1,10.77.0.2:2,10.77.0.3:2", "-p", 12345, "python", script(REPORT), *ODD
    ranks = reports(cluster.run("node1", *RUN, *line, env={**env, "CUDA_VISIBLE_DEVICES": "3"}, cwd=cwd))
    assert column(ranks, "host") == ["node1", "node2", "node2", "node3"]
    assert column(ranks, "HOROVOD_LOCAL_RANK") == ["0", "0", "1", "0"]
    assert column(ranks, "HOROVOD_CROSS_RANK") == ["0", "1", "0", "2"]
    assert column(ranks, "CUDA_VISIBLE_DEVICES") == ["3", None, None, None]
    assert column(ranks, "GLOO_SOCKET_IFNAME") == ["eno1", "enp5s0", "enp5s0", "eth0"]
    for rank in ranks:
        assert (rank["argv"], rank["cwd"]) == (ODD, str(cwd))
        assert os.path.dirname(rank["python"]) == os.path.dirname(sys.executable)
        assert env.items() <= rank.items()
    assert log.read_text().count("Accepted publickey") == logins + 1
    assert not cluster.leftovers()


def test_a_hostfile_with_two_names_of_one_remote_host(cluster, script, tmp_path):
    (tmp_path / "hosts").write_bytes(b"# lab\r\nnode2 slots=1\r\n\r\n10.77.0.2 slots=1\r\nnode3 slots=4\r\n")
    line = "-np", 3, "--hostfile", tmp_path / "hosts", "-p", 12345, "python", script(REPORT)
    ranks = reports(cluster.run("node1", *RUN, *line))
    assert column(ranks, "LOCAL_RANK") == ["0", "1", "0"]
    assert column(ranks, "MASTER_ADDR") == ["10.78.0.2"] * 3  # ib0 comes before Ethernet


def test_named_interfaces_are_used_and_a_login_may_print(cluster, script):
    (profile := cluster.directory / "home/.bashrc").write_text("printf 'Welcome\\n[no newline'")
    line = "-H", "node2,node3", "--network-interface", "enp5s0", "--network-interface", "eth0"
    try:
        ranks = reports(cluster.run("node1", *RUN, *line, "python", script(REPORT)))
    finally:
        profile.unlink()
    assert column(ranks, "MASTER_ADDR") == ["10.77.0.2"] * 2
    assert column(ranks, "HOROVOD_GLOO_IFACE") == ["enp5s0,eth0"] * 2


def test_an_interface_that_rank_0_lacks_is_named(cluster):
    line = "-H", "node1,node2", "--network-interface", "ib0", "printenv", "MASTER_ADDR"
    result = cluster.run("node1", *RUN, *line, check=True)
    assert "node1 has no interface ib0" in result.stderr and result.stdout.count(":node1\n") == 2


def test_hosts_with_ipv6_only(script):
    with or_skip(Cluster(ipv6=True)) as cluster:
        line = "-H", "[fd77::1]:1,[fd77::2]:1", "-p", 12345, "python", script(REPORT)
        ranks = reports(cluster.run("node1", *RUN, *line))
    assert (column(ranks, "host"), column(ranks, "MASTER_ADDR")) == (["node1", "node2"], ["fd77::1"] * 2)


def test_plain_gloo_needs_no_address(cluster, warm, script):
    body = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(rank + 1))
        dist.destroy_process_group()
        sys.exit(total.item() != 3)
    """
    cluster.run("node1", *RUN, "-H", "node1,node2", *warm, script(body), check=True)


def test_plain_gloo_is_told_a_named_interface_even_if_the_hosts_name_would_serve(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "10.77.0.1")
    assert [master_addr.gloo_interface("127.0.0.1", named) for named in (False, True)] == [None, "lo"]


def test_a_machine_without_ssh_can_still_use_mpirun(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert agent_commands.host_key_options("n1", []) == []


@pytest.mark.parametrize(
    ("hosts", "reason"),
    [
        ("stranger@node2", "Permission denied"),
        ("10.77.0.2", "port 22: Connection refused"),
        ("node9", "Could not resolve hostname node9"),
    ],
)
def test_a_host_that_cannot_be_reached_is_named_and_nothing_starts(cluster, tmp_path, hosts, reason):
    result = cluster.run("node1", *RUN, "-H", f"node1,{hosts},node3", "touch", tmp_path / "ran")
    assert result.returncode == 1
    assert f"  {hosts}: " in result.stderr and reason in result.stderr
    assert f"-- {hosts} {sys.executable}" in result.stderr
    assert not (tmp_path / "ran").exists()
    assert not cluster.leftovers()


def test_a_missing_directory_or_python_is_named_with_its_host(cluster):
    here = "/var/tmp/only-here"  # each host has its own /var/tmp
    cluster.run("node1", "sh", "-c", f"mkdir -p {here} && ln -sfn {sys.prefix} {here}/env", check=True)
    result = cluster.run("node1", *RUN, "-H", "node2", "true", cwd=here)
    assert (result.returncode, f"node2: cannot enter {here}: No such file" in result.stderr) == (1, True)
    python = sys.executable.replace(sys.prefix, f"{here}/env")
    result = cluster.run("node1", python, *RUN[1:], "-H", "node2", "true")
    assert result.returncode == 1
    assert "  node2: env: " in result.stderr and python in result.stderr


def test_a_host_with_another_version_is_named(cluster):
    code = "import sys, rondel.cli; rondel.__version__ = '0.0'; sys.exit(rondel.cli.main())"
    result = cluster.run("node1", sys.executable, "-c", code, "run", "-H", "node2,node3", "true")
    said = f"  node2, node3: it has rondel {rondel.__version__} and the launcher has 0.0. Install the same"
    assert (result.returncode, said in result.stderr) == (1, True), result.stderr
    assert not cluster.leftovers()


def test_an_elastic_job_leaves_out_hosts_that_refuse_or_do_not_answer(cluster):
    hang = '[ "$(hostname)" != node2 ] || { cat >/dev/null; exit; }'
    (profile := cluster.directory / "home/.bashrc").write_text(hang)
    line = "-np", 1, "--min-np", 1, "--max-np", 3, "-H", "node1,node2,stranger@node3", "--start-timeout", 5
    try:
        result = cluster.run("node1", *RUN, *line, "printenv", "WORLD_SIZE", check=True)
    finally:
        profile.unlink()
    assert result.stdout == "[0]<stdout>:1\n"
    assert result.stderr.count("a host cannot be reached") == 2
    assert "  node2: no answer within 5 s" in result.stderr and "Permission denied" in result.stderr
    assert not cluster.leftovers()


def test_a_login_that_hangs_ends_at_the_start_timeout(cluster):
    (profile := cluster.directory / "home/.bashrc").write_text("echo Which cluster; cat >/dev/null; exit")
    try:
        result = cluster.run("node1", *RUN, "-H", "node2,node3", "--start-timeout", 1, "true")
    finally:
        profile.unlink()
    assert (result.returncode, "node2, node3: no answer within 1 s" in result.stderr) == (1, True)
    assert "Which cluster" in result.stderr
    assert not cluster.leftovers()


def test_a_remote_failure_names_its_host(cluster, script):
    body = "breed(); meet(); rank == 1 and 1 / 0; time.sleep(600)"
    result = cluster.run("node1", *RUN, "-H", "node1,node2,node3", "python", script(body))
    assert (result.returncode, "rank 1 on node2 exited with status 1" in result.stderr) == (1, True)
    assert result.stderr.endswith("[1]<stderr>:ZeroDivisionError: division by zero\n")
    assert not cluster.leftovers()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda n: n.name)
@pytest.mark.parametrize("how", ["ssh", "srun", pytest.param("mpirun", marks=needs_mpi)])
def test_nothing_outlives_the_launcher_on_any_host(cluster, script, tmp_path, how, number):
    line = [*RUN, "-H", "node1,node2", *["--mpi"] * (how == "mpirun"), "python", script(HOLD)]
    if how == "srun":  # an allocation that lasts, so that it is not Slurm that cleans up
        granted = cluster.run("node1", "salloc", "--no-shell", "-w", "node1,node2", "-n2", check=True).stderr
        job_id = granted.partition("Granted job allocation ")[2].split()[0]
        slurm = {"JOB_ID": job_id, "JOB_NODELIST": "node[1-2]", "TASKS_PER_NODE": "1(x2)"}
        line = ["env", *(f"SLURM_{name}={value}" for name, value in slurm.items()), *line]
    try:
        job = cluster.start("node1", *line)
        assert [job.stdout.readline()[-3:] for _ in range(2)] == ["up\n"] * 2
        assert any(how in process for process in cluster.processes("node1").values())
        job.send_signal(number)
        job.communicate(timeout=60)
        assert not cluster.leftovers()
    finally:
        if how == "srun":
            cluster.run("node1", "scancel", job_id)


def test_nothing_outlives_a_remote_agent_that_is_killed_with_its_reaper(cluster, script):
    body = "breed(); os.killpg(os.getpgid(os.getppid()), signal.SIGKILL); time.sleep(600)"
    result = cluster.run("node1", *RUN, "-H", "node2", "python", script(body))
    assert (result.returncode, "lost node2, the host of rank 0" in result.stderr) == (1, True)
    assert not cluster.leftovers()


def test_a_lost_link_ends_the_job_on_both_sides(cluster, script):
    job = cluster.start(
        "node1", *RUN, "-H", "node1,node2", "python", script(HOLD), env={"RONDEL_HEARTBEAT_SECONDS": "2"}
    )
    assert job.stdout.readline() and job.stdout.readline()
    with cluster.link_down("node2"):
        assert "lost node2, the host of rank 1: it has been silent for 2 s" in job.communicate(timeout=60)[1]
        assert job.returncode == 1
        deadline = time.monotonic() + 30
        while left := [line for line in cluster.processes("node2").values() if "sshd" not in line]:
            assert time.monotonic() < deadline, left
            time.sleep(0.1)


def test_an_allocation_gives_the_hosts_and_tasks_and_srun_starts_them(cluster, script, tmp_path):
    with batch(
        cluster, tmp_path, "-N2 -n3 -c2 -w node2,node3", f"{' '.join(RUN)} python {script(REPORT)}"
    ) as out:
        ranks = reports(subprocess.CompletedProcess([], 0, out.read()))
    assert column(ranks, "host") == ["node2", "node2", "node3"]
    assert column(ranks, "SLURMD_NODENAME") == ["node2", "node2", "node3"]
    assert column(ranks, "SLURM_CPUS_ON_NODE") == ["4", "4", "2"]  # all that the job has there
    assert column(ranks, "SSH_CONNECTION") == [None] * 3
    assert not cluster.leftovers()


@needs_mpi
def test_mpi_starts_the_ranks_under_mpirun(cluster, script, tmp_path):
    if b"Open" not in subprocess.run([shutil.which("mpirun"), "--version"], capture_output=True).stdout:
        pytest.skip("needs Open MPI")
    wanted = {"RONDEL_TRANSPORT": "mpi", "EXTRA": "1", "MINE": "a b", "RONDEL_STORE": None}
    wanted["RONDEL_RESTART_COUNT"] = "0"
    body = f"""
        seen = {{name: os.getenv(name) for name in {list(wanted)}}}
        print("[", json.dumps(os.uname().nodename), ",", end="")
        time.sleep(0.1)
        print(json.dumps(seen), "]")
    """
    flags = "--mpi", "--mpi-args=-x EXTRA=1", "--output-filename", tmp_path
    line = *flags, "-H", "10.77.0.1:1,10.77.0.2:2", "-p", 12345, "python", script(body)
    ranks = reports(cluster.run("node1", *RUN, *line, env={"MINE": "a b"}))
    assert ranks == [["node1", wanted], ["node2", wanted], ["node2", wanted]]
    assert json.loads((tmp_path / "rank.2/stdout").read_text().partition(":")[2]) == ranks[2]
    plain = cluster.run("node1", *RUN, "--mpi", "--no-prefix", "-H", "node1,node2", "echo", "{}", check=True)
    assert plain.stdout == "{}\n" * 2
