"""Ranks meet under every launcher with no address, port or interface setting."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster import Cluster, or_skip
from rondel.bootstrap import rendezvous
from rondel.errors import StartError
from rondel.net import wire
from rondel.net.store import Store
from rondel.net.store_server import StoreServer

MEET = [sys.executable, Path(__file__).with_name("meet.py")]
# Open MPI's own TCP transport hangs on docker0 and on an ib0 that not all hosts have.
MPI_TCP = {"OMPI_MCA_btl_tcp_if_include": "10.77.0.0/24"}
BRIEF = {"HOROVOD_START_TIMEOUT": "1"}
# Each host has a /var/tmp of its own.
NO_SHARED_DISK = ["env", "-C", "/var/tmp", "HOME=/var/tmp"]


def shown(cluster, *command, host="node1", **options):
    done = cluster.run(host, *command, check=True, **options)
    return [json.loads(line[line.index("{") :]) for line in done.stdout.splitlines()]


def need(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def mpich(folder):
    """Its launcher, and the variables that make mpi4py use its library."""
    hydra = Path(need("mpiexec.hydra")).resolve()
    library, *_ = [*hydra.parents[1].glob("lib/libmpi.so.12"), *hydra.parents[1].glob("lib/*/libmpich.so.12")]
    (folder / "libmpi.so.12").symlink_to(library)  # the name that mpi4py's wheel asks for
    return hydra, {"LD_LIBRARY_PATH": f"{folder}:{library.parent}", "MPI4PY_MPIABI": "mpich"}


@pytest.fixture(scope="module")
def troubled(cluster):
    """What the jobs that wait for a timeout show. They wait together, while node3 has no route over ib0."""

    def on_rank_0(setting):
        return ["sh", "-c", f'[ $SLURM_PROCID = 0 ] && export {setting}; exec "$@"', "sh"]

    pair, brief = ["srun", "-w", "node2,node3"], ["env", "HOROVOD_START_TIMEOUT=1"]
    lines = {
        "no route": [*pair, *MEET],
        "no route to rank 0": [
            "env",
            "HOROVOD_START_TIMEOUT=5",
            *pair,
            *on_rank_0("GLOO_SOCKET_IFNAME=ib0"),
            *MEET,
        ],
        # Only rank 0 is impatient: when it gives up, the others learn why.
        "absent": ["srun", "-N3", *on_rank_0("HOROVOD_START_TIMEOUT=5"), *MEET, "absent=2"],
        "absent under MPICH": [
            *brief,
            "mpiexec.hydra",
            "-hosts",
            "node1,node2",
            "-np",
            "2",
            *MEET,
            "absent=1",
        ],
        "no shared disk": [*brief, "srun", "-N2", *NO_SHARED_DISK, *MEET],
        "secrets": [*brief, "srun", "-n2", "sh", "-c", 'RONDEL_SECRET=$SLURM_PROCID exec "$@"', "sh", *MEET],
    }
    cluster.run("node3", "ip", "route", "add", "prohibit", "10.78.0.2", check=True)
    with ThreadPoolExecutor(len(lines)) as pool:
        ended = {name: pool.submit(shown, cluster, *line, "meet") for name, line in lines.items()}
    cluster.run("node3", "ip", "route", "del", "prohibit", "10.78.0.2", check=True)
    return lambda name: ended[name].result()


def test_a_process_alone_is_a_job_of_one():
    info = rendezvous.meet()
    assert (info.size, info.hosts, info.address) == (1, [[0]], "127.0.0.1")
    assert info.exchange("topic", {"a": 1}) == [{"a": 1}]
    info.close()


@pytest.mark.parametrize("seconds", ["0", "99999999", "inf"])
def test_any_start_timeout_can_be_waited_for(monkeypatch, seconds):
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", seconds)
    monkeypatch.setattr("rondel.bootstrap.root_address.WARNING_SECONDS", 0)
    info = rendezvous.meet()
    info.size = 2
    info.host_names *= 2
    threading.Timer(0.05, info.server.answer, [json.dumps(["gather", "topic", 1, 2, "b", None, 0])]).start()
    assert info.exchange("topic", "a") == ["a", "b"]
    info.close()


def test_asking_for_ranks_that_nobody_started_fails_at_once():
    with pytest.raises(StartError, match="a job of 4 ranks was asked for, but 1 were started"):
        rendezvous.meet(None, 0, 4)


def test_srun_meets_again_after_closing_and_leaves_nothing(cluster, tmp_path):
    line = ["srun", "-N3", "-n4", "--distribution=cyclic", *MEET, "meet", "meet"]
    first, second = shown(cluster, *line, cwd=tmp_path)
    assert first["hosts"] == second["hosts"] == [[0, 3], [1], [2]]
    assert first["interfaces"] == ["eno1", "enp5s0", "eth0", "eno1"]
    assert first["addresses"] == ["10.77.0.1", "10.77.0.2", "10.77.0.3", "10.77.0.1"]
    assert first["listening"] == []
    assert len(first["secrets"]) == 1 and first["secrets"] != second["secrets"]
    assert [*tmp_path.iterdir(), *cluster.directory.glob("home/.rondel*")] == []


def test_srun_needs_only_one_of_home_and_working_directory_shared(cluster, tmp_path):
    for private in (["HOME=/var/tmp"], ["HOME=/nowhere"], ["-C", "/var/tmp"]):
        (got,) = shown(cluster, "srun", "-N2", "env", *private, *MEET, "meet", cwd=tmp_path)
        assert got["hosts"] == [[0], [1]]


def test_the_parts_of_a_heterogeneous_job_are_one_job(cluster):
    (got,) = shown(cluster, "srun", "-n1", "-w", "node2", ":", "-n2", "-w", "node3", *MEET, "meet")
    assert got["hosts"] == [[0], [1, 2]]


def test_two_steps_on_the_same_hosts_do_not_mix(cluster):
    step = f"srun --overlap -N2 -n2 {MEET[0]} {MEET[1]} meet"
    one, other = shown(cluster, "salloc", "-N2", "sh", "-c", f"{step} & {step}; wait")
    assert one["hosts"] == other["hosts"] == [[0], [1]] and one["secrets"] != other["secrets"]


def test_one_host_uses_loopback_whatever_its_ranks_call_it(cluster):
    rename = ["unshare", "--uts", "sh", "-c", 'hostname "box$OMPI_COMM_WORLD_RANK"; exec "$@"', "sh"]
    line = [need("mpirun"), "-np", "2", "--oversubscribe", *rename, *MEET, "meet"]
    (got,) = shown(cluster, *line, env={"GLOO_SOCKET_IFNAME": "eno1"})
    assert (got["hosts"], got["names"], got["interfaces"]) == ([[0, 1]], ["box0", "box1"], ["lo", "lo"])


def test_hosts_of_one_name_are_told_apart(cluster):
    rename = ["unshare", "--uts", "sh", "-c", 'hostname same; exec "$@"', "sh"]
    (got,) = shown(cluster, need("mpirun"), "-H", "node1,node2", *rename, *MEET, "meet")
    assert (got["hosts"], got["names"]) == ([[0], [1]], ["same", "same"])


def test_ipoib_comes_before_ethernet_and_the_line_says_so(cluster):
    done = cluster.run("node1", "srun", "-w", "node2,node3", "-n3", *MEET, "meet", check=True)
    assert json.loads(done.stdout)["addresses"] == ["10.78.0.2", "10.78.0.2", "10.78.0.3"]
    assert done.stderr == "rondel: 3 ranks on 2 hosts, transport none, interface ib0\n"


def test_an_interface_that_is_up_but_reaches_nobody_is_passed_over(troubled):
    (got,) = troubled("no route")
    assert got["interfaces"] == ["enp5s0", "eth0"]
    assert any("node3 cannot reach node2 at ib0 (10.78.0.2)" in text for text in got["failed_probes"])


def test_each_host_takes_its_own_of_the_named_interfaces(cluster):
    line = ["srun", "-w", "node2,node3", *MEET, "meet"]
    (got,) = shown(cluster, *line, env={"GLOO_SOCKET_IFNAME": "eth0,enp5s0"})
    assert got["interfaces"] == ["enp5s0", "eth0"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("eth0", "node2 has no interface named eth0 that leads to other hosts; it has lo (127.0.0.1), "),
        ("lo", "node3 has no interface named lo that leads to other hosts"),
    ],
)
def test_all_ranks_name_the_host_that_lacks_the_named_interface(cluster, name, words):
    got = shown(cluster, "srun", "-w", "node2,node3", "-n3", *MEET, "meet", env={"GLOO_SOCKET_IFNAME": name})
    assert len(got) == 3 and all(words in each["error"] for each in got)


def test_a_missing_rank_is_named_with_its_host_by_all_the_others(troubled):
    got = troubled("absent")
    assert len(got) == 2
    for each in got:
        assert "rank 2 did not call init()" in each["error"] and "missing on node3" in each["error"]
    assert any("Rank 0 listened on 10.77.0.1:" in each["error"] for each in got)


def test_ranks_say_where_they_looked_for_rank_0(troubled):
    got = troubled("no shared disk")
    (error,) = [each["error"] for each in got if "has no word from rank 0" in each["error"]]
    assert "a file in /var/tmp" in error and "`rondel run`" in error


def test_a_rank_says_which_addresses_of_rank_0_it_dialled(troubled):
    got = troubled("no route to rank 0")
    (error,) = [each["error"] for each in got if "on node3 cannot reach rank 0" in each["error"]]
    assert "10.78.0.2:" in error and "10.77.0.2" not in error


def test_a_batch_script_without_srun_runs_alone_and_says_how_to_launch(cluster, tmp_path):
    script = f"{MEET[0]} {MEET[1]} meet"
    cluster.run("node1", "sbatch", "-W", "-n2", "-o", tmp_path / "out", "--wrap", script, check=True)
    hint, result = (tmp_path / "out").read_text().splitlines()
    assert "has 2 tasks" in hint and "srun python" in hint
    assert json.loads(result)["hosts"] == [[0]]


def test_a_command_typed_in_an_interactive_step_runs_alone(cluster, tmp_path):
    keyboard, terminal = os.openpty()
    os.write(keyboard, f"{MEET[0]} {MEET[1]} meet >>{tmp_path}/out 2>&1; exit\n".encode())
    cluster.run("node1", "srun", "-n2", "--pty", "sh", stdin=terminal, stdout=terminal, env=BRIEF)
    os.close(keyboard)
    os.close(terminal)
    hint, result = (tmp_path / "out").read_text().splitlines()
    assert "has 2 tasks" in hint and json.loads(result)["hosts"] == [[0]]


@pytest.mark.parametrize("steps", [["meet", "mpi", "meet", "meet"], ["mpi", "meet"]], ids=" ".join)
def test_open_mpi_needs_no_shared_disk_and_mpi_still_works(cluster, steps):
    pytest.importorskip("mpi4py")
    line = [need("mpirun"), "-np", "3", "-H", "node2:2,node3:1", *NO_SHARED_DISK, *MEET, *steps]
    # mpirun itself is on a host without ranks. If it has lost count of them, the late one never finalizes.
    got = shown(cluster, *line, "late=1", env=MPI_TCP)
    assert [each.get("mpi") or each["hosts"] for each in got] == [
        3 if step == "mpi" else [[0, 1], [2]] for step in steps
    ]


def test_open_mpi_with_a_bundled_pmix_needs_no_shared_disk(cluster):
    prefix = Path(sys.prefix, "openmpi4")
    if not (prefix / "bin/mpirun").exists():
        pytest.skip("needs conda-forge's Open MPI 4: make openmpi4")
    assert not list(prefix.glob("lib/libpmix*"))
    line = [
        prefix / "bin/mpirun",
        "-np",
        "3",
        "-H",
        "node2:2,node3:1",
        *NO_SHARED_DISK,
        *MEET,
        "meet",
        "meet",
    ]
    assert [each["hosts"] for each in shown(cluster, *line)] == [[[0, 1], [2]]] * 2


def test_the_tasks_of_a_flux_job_meet(cluster, tmp_path):
    """With the variables of flux-environment(7), set by hand."""
    job = ["env", "-C", tmp_path, "FLUX_JOB_SIZE=2", "FLUX_TASK_LOCAL_ID=0"]
    other = cluster.start("node2", *job, "FLUX_JOB_ID=ƒ3ET", "FLUX_TASK_RANK=1", *MEET, "meet")
    (got,) = shown(cluster, *job, "FLUX_JOB_ID=ƒ3ET", "FLUX_TASK_RANK=0", *MEET, "meet")
    other.communicate(timeout=60)
    assert (got["launcher"], got["hosts"]) == ("Flux", [[0], [1]])
    (unnamed,) = shown(cluster, *job, "FLUX_TASK_RANK=1", *MEET, "meet")
    assert "gives its job no name" in unnamed["error"]


def test_pods_on_one_hosts_network_keep_their_launchers_local_ranks(cluster, tmp_path):
    (script := tmp_path / "pod.py").write_text(
        "import torch, horovod.torch as hvd; hvd.init()\n"
        "total = hvd.allreduce(torch.ones(1000), op=hvd.Sum).mean().item()\n"
        "print(hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size(), total)"
    )
    pod = ["unshare", "--pid", "--ipc", "--fork", "--mount-proc", "env", "LOCAL_RANK=0", "WORLD_SIZE=2"]
    pod += ["MASTER_ADDR=10.77.0.1", "MASTER_PORT=29502"]
    pods = [cluster.start("node1", *pod, f"RANK={rank}", sys.executable, script) for rank in (0, 1)]
    assert [each.communicate(timeout=120)[0] for each in pods] == ["0 1 0 2 2.0\n", "0 1 1 2 2.0\n"]
    assert [each.returncode for each in pods] == [0, 0]


def test_a_spawned_worker_that_imports_a_call_of_init_fails_at_once(cluster, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import multiprocessing, sys\n"
        "from rondel.bootstrap import rendezvous\n"
        "info = rendezvous.meet()\n"
        "if __name__ == '__main__' and info.rank == 0:\n"
        "    (worker := multiprocessing.get_context('spawn').Process()).start()\n"
        "    worker.join()\n"
        "    sys.exit(worker.exitcode)"
    )
    done = cluster.run("node1", sys.executable, "-m", "rondel", "run", "-np", "2", script)
    assert done.returncode == 1 and "has called init() while importing the script again" in done.stderr


@pytest.mark.parametrize("steps", [["meet", "meet"], ["meet", "mpi"], ["mpi", "meet"]], ids=" ".join)
def test_mpich_needs_no_shared_disk_and_mpi_still_works(cluster, tmp_path, steps):
    pytest.importorskip("mpi4py")
    hydra, env = mpich(tmp_path)
    got = shown(cluster, hydra, "-hosts", "node2,node3", "-np", "2", *NO_SHARED_DISK, *MEET, *steps, env=env)
    assert [each.get("mpi") or each["hosts"] for each in got] == [
        2 if step == "mpi" else [[0], [1]] for step in steps
    ]


def test_hydra_can_be_asked_with_over_a_thousand_files_open(cluster):
    line = [need("mpiexec.hydra"), "-hosts", "node2,node3", *NO_SHARED_DISK, *MEET, "crowd", "meet"]
    (got,) = shown(cluster, *line)
    assert got["hosts"] == [[0], [1]]


# Who starts MPI, the seconds that MPI_Finalize gets, what each rank does, and what a failed job says.
ENDINGS = {
    "a rank raises": ("rondel", 30, "time.sleep(600)", "sys.tracebacklimit = 0; 1 / 0", "division"),
    "the script's MPI": ("script", 30, "time.sleep(600)", "sys.tracebacklimit = 0; 1 / 0", "division"),
    "a rank exits with a status": ("rondel", 30, "time.sleep(0.2)", "exit('bad')", "bad"),
    "a rank works on": ("rondel", 2, "time.sleep(2.5)", "pass", None),
    "a rank is slow to wake": ("rondel", 30, "nap(0.1)", "time.sleep = lambda _: nap(0.3)", None),
    "stdout is closed": ("rondel", 30, "sys.stdout.close()", "sys.stdout = None", None),
    "one finalizes": ("rondel", 30, "MPI.Finalize()", "sys.exit(0)", None),
    "MPI hangs": ("rondel", 0.1, "MPI.Finalize = lambda: hold_gil(600)", "pass", "has not returned"),
}


def start_mpi_job(cluster, folder, starter, seconds, first, second, **variables):
    pytest.importorskip("mpi4py")
    script = f"""if True:
        import ctypes, sys, time, mpi4py
        from rondel.transport import mpi_exit
        mpi4py.rc.finalize = {starter == "script"}
        from mpi4py import MPI
        nap, hold_gil, mpi_exit._FINALIZE_SECONDS = time.sleep, ctypes.PyDLL(None).sleep, {seconds}
        plain = sys.exit, exit, quit
        mpi_exit.arm(ours={starter == "rondel"})
        assert plain == (sys.exit, exit, quit)
        MPI.COMM_WORLD.allreduce(1)
        if MPI.COMM_WORLD.rank == 0:
            {first}
        else:
            {second}
    """
    hydra, env = mpich(folder)
    return cluster.start("node2", hydra, "-hosts", "node2,node3", "python", "-c", script, env=env | variables)


@pytest.mark.parametrize("name", ENDINGS)
def test_an_mpi_job_ends_when_a_rank_fails_or_all_finish(cluster, tmp_path, name):
    *ending, said = ENDINGS[name]
    job = start_mpi_job(cluster, tmp_path, *ending)
    err = job.communicate(timeout=60)[1]
    assert job.returncode == 0 if said is None else job.returncode and said in err, err
    assert "Traceback" not in err and cluster.leftovers() == []


@pytest.mark.parametrize("starter", ["rondel", "script"])
def test_a_rank_that_has_exited_and_waits_for_mpi_says_so(cluster, tmp_path, starter):
    blocked = "MPI.COMM_WORLD.recv(source=1)"  # in the script's own call, where no check of rondel's sees it
    brief = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.5"}
    job = start_mpi_job(cluster, tmp_path, starter, 30, blocked, "raise SystemExit(3)", **brief)
    assert "on node3, rank 1 ended 0.5 s ago, and waits for the others" in job.stderr.readline()
    job.terminate()
    job.communicate(timeout=60)
    assert cluster.leftovers() == []


@pytest.mark.parametrize(("program", "launcher"), [("mpirun", "Open MPI"), ("mpiexec.hydra", "MPICH")])
def test_an_mpirun_inside_an_allocation_outranks_slurm(cluster, program, launcher):
    (got,) = shown(cluster, "salloc", "-N2", "-n3", need(program), *MEET, "meet")
    assert (got["launcher"], sorted(map(len, got["hosts"]))) == (launcher, [1, 2])


def test_a_missing_rank_is_named_under_mpirun(troubled):
    need("mpiexec.hydra")
    got = troubled("absent under MPICH")
    assert "rank 1 did not call init() within 1 s. The others are on node1." in got[0]["error"]


def test_rondel_run_meets_again_and_in_a_second_script(cluster):
    script = f"{MEET[0]} {MEET[1]} meet"
    got = shown(cluster, "rondel", "run", "-H", "node2:1,node3:1", "sh", "-c", f"{script} meet && {script}")
    assert [each["interfaces"] for each in got] == [["ib0", "ib0"]] * 3


def test_a_restart_by_torchrun_does_not_read_the_old_address(cluster, warm):
    line = "--nnodes 2 --max-restarts 1 --monitor-interval 0.1 --master-addr 10.77.0.2 --node-rank"
    torchrun = [*warm, Path(sys.executable).with_name("torchrun"), "--no-python", *line.split()]
    # Rank 0 alone is restarted, so restart counts differ. Meanwhile rank 1 finds its first address.
    first = cluster.start("node2", *torchrun, "0", *warm, MEET[1], "crash=1", "meet")
    second = cluster.start("node3", *torchrun, "1", *warm, MEET[1], "meet")
    out, err = first.communicate(timeout=120)
    second.communicate(timeout=120)
    assert first.returncode == second.returncode == 0, err
    assert json.loads(out)["interfaces"] == ["ib0", "ib0"]


def test_torchs_variables_set_by_hand_serve_twice(cluster, warm):
    job = ["env", "MASTER_ADDR=10.77.0.1", "MASTER_PORT=29500", "WORLD_SIZE=2"]
    other = cluster.start("node2", *job, "RANK=1", *warm, MEET[1], "meet", "meet")
    got = shown(cluster, *job, "RANK=0", *warm, MEET[1], "meet", "meet")
    other.communicate(timeout=60)
    assert [(each["hosts"], each["listening"]) for each in got] == [([[0], [1]], [])] * 2


def by_hand(cluster, warm, host, rank, size=3):
    job = ["env", "MASTER_ADDR=10.77.0.1", "MASTER_PORT=29501", f"WORLD_SIZE={size}", f"RANK={rank}"]
    process = cluster.start(host, *job, *warm, MEET[1], "tell", "meet")
    return process, int(process.stdout.readline())


def error_of(process):
    with process:
        return json.loads(process.stdout.read())["error"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_claimed_twice_fails_the_job_and_both_claimants_are_named(cluster, warm, rank):
    ranks = [by_hand(cluster, warm, host, number) for number, host in enumerate(["node1", "node2"])]
    for process, _ in ranks:
        assert process.stdout.readline() == "connected\n"
    stranger, pid = by_hand(cluster, warm, "node3", rank)
    claimants = f"claim rank {rank}: pid {ranks[rank][1]} on node{rank + 1} and pid {pid} on node3."
    assert claimants in error_of(stranger)
    last, _ = by_hand(cluster, warm, "node3", 2)
    assert last.stdout.readline() == "connected\n"
    assert all(claimants in error_of(process) for process in (ranks[0][0], ranks[1][0], last))


def test_a_rank_of_another_size_is_refused_and_a_killed_one_can_be_started_again(cluster, warm):
    (first, _), (killed, pid) = by_hand(cluster, warm, "node1", 0), by_hand(cluster, warm, "node2", 1)
    assert first.stdout.readline() == killed.stdout.readline() == "connected\n"
    stranger, _ = by_hand(cluster, warm, "node3", 3, size=4)
    assert "rank 3 is one of 4 ranks, but has found the rank 0 of 3" in error_of(stranger)
    cluster.run("node2", "sh", "-c", f"kill -KILL {pid}", check=True)
    killed.communicate(timeout=60)
    again, _ = by_hand(cluster, warm, "node2", 1)
    assert again.stdout.readline() == "connected\n"
    last, _ = by_hand(cluster, warm, "node3", 2)
    assert json.loads(first.communicate(timeout=60)[0])["hosts"] == [[0], [1], [2]]
    assert all("error" not in process.communicate(timeout=60)[0] for process in (again, last))


def test_children_of_spawn_ignore_the_variables_of_their_parent(cluster, warm, tmp_path):
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
    got = shown(cluster, *warm, MEET[1], f"spawn={tmp_path}/store", env=env)
    assert [(each["hosts"], each["interfaces"], each["listening"]) for each in got] == [
        ([[0, 1]], ["lo", "lo"], [])
    ] * 2


def test_hosts_with_ipv6_only_meet(tmp_path):
    job = ["env", "-C", tmp_path, "PALS_APID=7", "PMI_SIZE=2"]
    with or_skip(Cluster(ipv6=True)) as cluster:
        other = cluster.start("node2", *job, "PALS_RANKID=1", *MEET, "meet")
        (got,) = shown(cluster, *job, "PALS_RANKID=0", *MEET, "meet")
        other.communicate(timeout=60)
    assert got["addresses"] == ["fd77::1", "fd77::2"]


def test_ranks_with_different_values_of_the_users_secret_do_not_meet(troubled):
    got = troubled("secrets")
    assert len(got) == 2 and all("error" in each for each in got)


def test_the_store_admits_only_the_job():
    server = StoreServer("127.0.0.1", b"right")
    with pytest.raises(ConnectionError):
        wire.dial("127.0.0.1", server.port, b"wrong")
    store = Store(wire.dial("127.0.0.1", server.port, b"right"))
    server.stop_listening()
    with pytest.raises(ConnectionRefusedError):
        wire.dial("127.0.0.1", server.port, b"right")
    store.set("key", [1])
    assert store.get(["key", "other"]) == {"key": [1]}
    store.close()
    server.close()


def test_rank_0_leaves_an_exchange_only_when_all_have_their_answers(monkeypatch):
    # Its next call may hold the GIL until the others follow, as `from mpi4py import MPI` does.
    server, answered, waiting = StoreServer("127.0.0.1", b"secret"), [], threading.Event()
    submit = server.submit

    def slowly_for_rank_1(message, send):
        def reply(data):
            time.sleep(0.3 * message[2])
            answered.append(message[2])
            send(data)

        waiting.set()
        return submit(message, reply)

    monkeypatch.setattr(server, "submit", slowly_for_rank_1)
    first, second = (
        rendezvous.JobInfo("test", rank, 2, Store(wire.dial("127.0.0.1", server.port, b"secret"), "0/"), b"")
        for rank in range(2)
    )
    first.server = server
    other = threading.Thread(target=lambda: waiting.wait(30) and second.exchange("topic", "b"))
    other.start()
    assert first.exchange("topic", "a") == ["a", "b"]
    assert answered == [0, 1]
    other.join()
    second.close()
    first.close()


def exchange_among(size, value, wanted=lambda rank: None):
    """Each rank's result, and the requests and replies that the store saw."""
    server, requests, replies = StoreServer("127.0.0.1", b"secret"), [], []
    submit = server.submit

    def counted(message, send):
        requests.append(json.dumps(message))
        return submit(message, lambda data: replies.append(data) or send(data))

    def rank(number):
        with contextlib.closing(Store(wire.dial("127.0.0.1", server.port, b"secret"))) as store:
            info = rendezvous.JobInfo("test", number, size, store, b"")
            return info.exchange("topic", value(number), wanted(number))

    server.submit = counted
    with contextlib.closing(server), ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size))), requests, replies


def test_an_exchange_costs_one_request_a_rank_and_its_reply_is_encoded_once():
    results, requests, replies = exchange_among(200, lambda rank: -rank)
    assert results == [[-number for number in range(200)]] * 200
    assert len(requests) == 200 and max(map(len, requests)) < 60
    assert len({*map(id, replies)}) == 1


def test_equal_values_travel_once():
    results, _, replies = exchange_among(100, lambda rank: "odd" if rank % 2 else "even")
    assert results == [["even", "odd"] * 50] * 100 and max(map(len, replies)) < 60


def test_only_the_wanted_values_travel():
    results, _, replies = exchange_among(100, lambda rank: -rank, lambda rank: [rank // 2])
    assert results == [[-at if at == rank // 2 else None for at in range(100)] for rank in range(100)]
    assert max(map(len, replies)) < 60


def test_the_threads_that_serve_the_store_are_named_as_rondels():
    # A thread with another name may be the user's, and so delays a DeadlockError.
    before = set(threading.enumerate())
    info = rendezvous.meet()
    names = [thread.name for thread in set(threading.enumerate()) - before]
    info.close()
    assert names and all(name.startswith("rondel-") for name in names), names
