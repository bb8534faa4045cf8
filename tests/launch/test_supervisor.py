import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from launch.conftest import ODD, reports
from rondel.system import machine

PYTHON = sys.executable


def test_each_rank_learns_its_place(launcher, script):
    got = reports(launcher.run("-np", 3, PYTHON, script("meet(); print(json.dumps(dict(os.environ)))")))
    for rank, env in enumerate(got):
        for name in ("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "RANK", "LOCAL_RANK"):
            assert env[name] == str(rank)
        for name in ("HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            assert env[name] == "3"
        assert (env["HOROVOD_CROSS_RANK"], env["HOROVOD_CROSS_SIZE"]) == ("0", "1")
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("127.0.0.1", got[0]["MASTER_PORT"])
        assert env["PYTHONUNBUFFERED"] == "1"
    assert len(got) == 3


def test_a_script_gets_each_variable_that_torchrun_sets(cluster, tmp_path):
    (path := tmp_path / "show.py").write_text(
        "import json, os; os.write(1, json.dumps(dict(os.environ)).encode() + b'\\n')"
    )

    def seen(*words):
        lines = cluster.run("node1", *words, path, check=True).stdout.splitlines()
        return sorted(map(json.loads, lines), key=lambda env: env["RANK"])

    flags = "--nproc-per-node=2", "--max-restarts=3"
    ours = PYTHON, "-m", "rondel", "run", "--no-prefix", *flags
    (plain,) = cluster.run("node1", PYTHON, path, check=True).stdout.splitlines()
    optional = {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}  # between torchrun's own parts
    own = {
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_USE_AGENT_STORE",
        "OMP_NUM_THREADS",
    }
    torchrun = seen(PYTHON, "-m", "torch.distributed.run", "--standalone", *flags)
    for want, got in zip(torchrun, seen(*ours), strict=True):
        names = want.keys() - json.loads(plain).keys() - optional
        assert len(names) > 12 and names <= got.keys()
        assert {name: got[name] for name in names - own} == {name: want[name] for name in names - own}
    spread = seen(*ours, "-H", "node1,node2")
    places = [env["GROUP_RANK"] + env["NODE_RANK"] + env["GROUP_WORLD_SIZE"] for env in spread]
    assert places == ["002", "002", "112", "112"]
    assert len({env["TORCHELASTIC_RUN_ID"] for env in spread}) == 1


def test_arguments_and_variables_arrive_intact(launcher, script):
    env = {f"odd name.{at}": value for at, value in enumerate(ODD)}
    body = "print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    result = launcher.run("-np", 1, PYTHON, script(body), *ODD, env={**env, "BASH_FUNC_f%%": "() { :; }"})
    ((arguments, seen),) = reports(result)
    assert arguments == ODD
    assert env.items() <= seen.items()
    assert "BASH_FUNC_f%%" not in seen


def test_text_that_the_locale_cannot_encode_arrives_as_utf_8(launcher):
    line = ["run", "-np", "1", "--output-filename", "lög", "--timeline-filename", "tïme", "sh", "-c"]
    line += ['echo "$HOROVOD_TIMELINE $0 $1"', "ünï"]
    code = f"import sys, rondel.cli; sys.argv[1:1] = {line!a}; sys.exit(rondel.cli.main())"
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [PYTHON, "-c", code, "räw".encode()]
    result = subprocess.run(command, env=env, cwd=launcher.directory, capture_output=True, timeout=60)
    assert result.stdout == "[0]<stdout>:tïme ünï räw\n".encode(), result.stderr
    assert (launcher.directory / os.fsdecode("lög/rank.0/stdout".encode())).read_bytes() == result.stdout


def test_modules_in_the_working_directory_do_not_break_the_agent(launcher, tmp_path):
    (tmp_path / "psutil.py").write_text("raise SystemExit(9)")
    (tmp_path / "job").write_text("echo $A; read line; echo $line")  # and no #! line
    (tmp_path / "job").chmod(0o755)
    process = launcher.start("-np", 1, "./job", env={"A": "a"}, stdin=subprocess.PIPE)
    assert process.communicate("typed\n", 60)[0] == "[0]<stdout>:a\n[0]<stdout>:typed\n"


def test_two_names_of_this_machine_are_one_host(launcher):
    result = launcher.run(
        "-H", "localhost:1,127.0.0.1:2", "sh", "-c", 'echo "[$LOCAL_RANK, $LOCAL_WORLD_SIZE]"'
    )
    assert reports(result) == [[0, 3], [1, 3], [2, 3]]


def test_the_secret_is_on_no_command_line_and_only_loopback_listens(launcher, script):
    job = launcher.start("-np", 1, PYTHON, script("print(os.environ['RONDEL_SECRET']); time.sleep(600)"))
    secret = job.stdout.readline().strip().partition(":")[2]
    assert len(secret) == 64
    assert not any(secret in " ".join(process.cmdline()) for process in launcher.processes())
    listening = [
        (process.pid == job.pid, connection.laddr.ip)
        for process in launcher.processes()
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert listening == [(False, "127.0.0.1")]
    job.terminate()
    job.communicate(timeout=60)


def test_cores_are_shared_unless_the_user_has_chosen(launcher, script):
    cores = sum(map(len, machine.numa_nodes()))
    if cores < 2 or machine.cpu_quota() < cores:
        pytest.skip("needs two whole cores")
    allowed = sorted(os.sched_getaffinity(0))
    show = (
        PYTHON,
        script("print(json.dumps([sorted(os.sched_getaffinity(0)), os.getenv('OMP_NUM_THREADS')]))"),
    )
    assert reports(launcher.run("-np", 1, *show)) == [[allowed, str(cores)]]
    (first, threads), (second, _) = reports(launcher.run("-np", 2, *show))
    assert (sorted(first + second), threads) == (allowed, str(cores // 2))
    many = str(len(allowed))
    assert reports(launcher.run("-np", 2, *show, env={"OMP_NUM_THREADS": many})) == [[allowed, many]] * 2
    assert reports(launcher.run("-np", 2, "--no-bind", *show)) == [[allowed, threads]] * 2


def test_a_failure_ends_the_job_with_its_status_and_its_traceback_last(launcher, script):
    body = """
        breed()
        signal.signal(signal.SIGTERM, lambda *_: print("going on", file=sys.stderr))
        meet()
        if rank == 1:
            import atexit
            atexit.register(os._exit, 7)
            try:
                {}["key"]
            except KeyError:
                raise ValueError("bad batch")
        time.sleep(600)
    """
    result = launcher.run("-np", 3, PYTHON, script(body))
    before, report = result.stderr.split("rondel: rank 1 on localhost exited with status 7.\n")
    assert result.returncode == 7
    assert "[2]<stderr>:going on" in before
    assert report.startswith("[1]<stderr>:Traceback") and "KeyError: 'key'" in report
    assert report.endswith("[1]<stderr>:ValueError: bad batch\n")


@pytest.mark.parametrize(
    ("culprit", "status", "said"),
    [
        ("raise KeyError('real')", 1, "rank 2 on localhost exited with status 1.\n[2]<stderr>:Traceback"),
        ("os.kill(os.getpid(), 9)", 137, "rank 2 on localhost was killed by SIGKILL."),
        (
            "pass",
            1,
            "rank 2 on localhost exited with status 0 while other ranks needed it.\nrank 2 has left.",
        ),
        ("os.kill(os.getpid(), signal.SIGSTOP)", 1, "rank 2 on localhost held up the job and was stopped."),
    ],
)
def test_the_rank_that_its_peers_blame_is_reported_though_it_ends_last(
    launcher, script, culprit, status, said
):
    body = f"""
        store.set(f"pid{{rank}}", os.getpid())
        meet()
        if rank == 0:
            store.set("cause", {{"rank": 2, "text": "has left."}}, replace=False)
            os._exit(3)
        if rank == 1:
            time.sleep(600)
        while os.path.exists(f"/proc/{{store.get(['pid1'])['pid1']}}"):  # until the launcher has acted
            time.sleep(0.01)
        {culprit}
    """
    result = launcher.run("-np", 3, PYTHON, script(body))
    assert result.returncode == status
    assert said in result.stderr


def test_the_errors_that_a_failure_sets_off_in_real_peers_are_not_reported(cluster, warm, script):
    body = """
        import atexit
        atexit.register(time.sleep, 0.2 * rank)  # after it has told its peer that it leaves
        import horovod.torch as hvd
        hvd.init()
        if rank == 1:
            sys.exit(5)
        hvd.barrier()
    """
    result = cluster.run("node1", "rondel", "run", "-np", 2, *warm, script(body))
    assert (result.returncode, "rank 1 on localhost exited with status 5" in result.stderr) == (5, True)


def test_the_agent_is_the_only_monitor_through_many_inits_and_ends_a_hung_job(cluster, warm, script):
    body = """
        import posix, psutil, horovod.torch as hvd
        open_files = []
        for _ in range(8):
            hvd.shutdown()
            hvd.init()
            hvd.barrier()
            agent = _wire.dial_unix(os.environ["RONDEL_MONITOR"].split()[1])
            open_files.append(psutil.Process(_wire.peer(agent.socket)[0]).num_fds())
            agent.close()
        monitors = [p for p in psutil.process_iter() if "monitor.main" in " ".join(p.cmdline())]
        print(json.dumps([len(monitors), open_files[-1] - open_files[0] < 7, os._exit is posix._exit]))
        time.sleep(600)
    """
    stall = "--stall-check-warning-time-seconds", 2, "--stall-check-shutdown-time-seconds", 2
    result = cluster.run("node1", "rondel", "run", "-H", "node1,node2", *stall, *warm, script(body))
    assert (result.returncode, result.stdout.count("[0, true, true]")) == (1, 2), result
    assert "ranks 0-1 are running outside rondel:" in result.stderr
    assert result.stderr.endswith("rondel: the job hung: no rank has computed or printed for 2 s.\n")


def test_ranks_that_a_rank_spawns_share_the_agents_monitor(cluster, warm, script):
    body = """
        import psutil, torch, torch.distributed as dist, rondel.backend
        def work(rank):
            dist.init_process_group("rondel", "tcp://127.0.0.1:29517", rank=rank, world_size=2)
            dist.barrier()
            if rank:
                print(sum("monitor.main" in " ".join(p.cmdline()) for p in psutil.process_iter()), flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
        ranks = [torch.multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(2)]
        [each.start() for each in ranks], [each.join() for each in ranks]
    """
    result = cluster.run("node1", "rondel", "run", "-np", 1, *warm, script(body), check=True)
    assert result.stdout.endswith(":0\n")
    assert re.search(r"\[0\]<stderr>:rondel: rank 1 \(node1\) (was killed|has died)", result.stderr), result


def test_a_rank_that_leaves_before_init_does_not_keep_the_others_waiting(launcher, script):
    result = launcher.run(
        "-np", 2, PYTHON, script("from rondel.bootstrap.rendezvous import meet; rank or meet()")
    )
    assert result.returncode == 1
    assert "rank 1 on localhost exited with status 0 while other ranks wait for it" in result.stderr


def test_ranks_may_finish_at_different_times(launcher):
    result = launcher.run("-np", 2, "sh", "-c", "sleep 0.$((RANK * 5)); echo $RANK")
    assert (reports(result), result.stderr) == ([0, 1], "")


def test_a_crash_shows_its_python_stack(launcher, script):
    result = launcher.run("-np", 1, PYTHON, script("import ctypes; ctypes.string_at(0)"))
    assert result.returncode == 139
    assert "train.py" in result.stderr.partition("was killed by SIGSEGV.")[2]


def test_a_missing_command_is_named(launcher):
    result = launcher.run("-np", 2, "train.py")
    assert result.returncode == 127
    assert "'train.py' could not be started: No such file or directory. Put `python`" in result.stderr


HOLD = """
    from multiprocessing import shared_memory
    breed()
    memory = shared_memory.SharedMemory(create=True, size=1)
    meet()
    print(memory.name)
    time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_nothing_outlives_a_signal_to_the_launchers_group(launcher, script, number):
    job = launcher.start("-np", 2, PYTHON, script(HOLD))
    files = [Path("/dev/shm", job.stdout.readline().strip().partition(":")[2]) for _ in range(2)]
    assert all(file.exists() for file in files)
    os.killpg(job.pid, number)
    job.communicate(timeout=60)
    assert job.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    assert not launcher.leftovers(wait=15 if number == signal.SIGKILL else 0)
    assert not any(file.exists() for file in files)


def test_a_second_ctrl_c_ends_ranks_that_ignore_the_first(launcher, script):
    body = """
        signal.signal(signal.SIGINT, lambda *_: (print("no"), time.sleep(4), print("still here")))
        print("up")
        time.sleep(600)
    """
    job = launcher.start("-np", 1, PYTHON, script(body))
    for line in ("up", "no"):
        assert job.stdout.readline() == f"[0]<stdout>:{line}\n"
        job.send_signal(signal.SIGINT)
    assert (job.communicate(timeout=60)[0], job.returncode) == ("", 130)


@pytest.mark.parametrize("with_reaper", [False, True], ids=["alone", "with its reaper"])
def test_nothing_outlives_a_killed_agent(launcher, script, with_reaper):
    job = launcher.start("-np", 1, PYTHON, script("breed(); print(os.getppid()); time.sleep(600)"))
    agent = int(job.stdout.readline().partition(":")[2])
    os.kill(-os.getpgid(agent) if with_reaper else agent, signal.SIGKILL)
    assert "lost localhost, the host of rank 0" in job.communicate(timeout=60)[1]
    assert job.returncode == 1


def test_user_signals_and_ctrl_z_reach_the_ranks(launcher, script):
    body = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)); print(os.getpid()); time.sleep(600)"
    job = launcher.start("-np", 1, PYTHON, script(body))
    processes = [psutil.Process(int(job.stdout.readline().partition(":")[2])), psutil.Process(job.pid)]
    job.send_signal(signal.SIGTSTP)
    while any(process.status() != psutil.STATUS_STOPPED for process in processes):
        time.sleep(0.01)
    job.send_signal(signal.SIGCONT)
    job.send_signal(signal.SIGUSR1)
    job.communicate(timeout=60)
    assert job.returncode == 0


def test_a_suspension_is_no_hang(launcher, script):
    body = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)); print('up'); time.sleep(600)"
    job = launcher.start("-np", 1, "--stall-check-shutdown-time-seconds", 2, PYTHON, script(body))
    job.stdout.readline()
    job.send_signal(signal.SIGTSTP)
    time.sleep(5)
    job.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    job.send_signal(signal.SIGUSR1)
    assert (job.communicate(timeout=60)[1], job.returncode) == ("", 0)


def test_a_closed_pipe_ends_the_job(launcher):
    job = launcher.start("-np", 2, "yes")
    assert job.stdout.readline().endswith("<stdout>:y\n")
    job.stdout.close()
    assert job.wait(60) == 141


def test_a_signal_ends_the_ranks_while_nobody_reads_the_output(launcher):
    job = launcher.start("-np", 1, "sh", "-c", "echo $$; exec yes")
    rank = psutil.Process(int(job.stdout.readline().partition(":")[2]))
    time.sleep(0.3)
    job.terminate()
    rank.wait(30)
    job.communicate(timeout=60)
    assert job.returncode == 143


def test_the_launcher_names_its_threads_and_puts_signal_handlers_back():
    code = """if True:
        import signal, sys, threading, rondel.cli
        signal.signal(signal.SIGUSR1, lambda *_: None)
        names = set()
        threading.settrace(lambda *_: names.add(threading.current_thread().name) or sys.settrace(None))
        status = rondel.cli.main()
        print(status, signal.getsignal(signal.SIGUSR1).__name__, *names)
    """
    result = subprocess.run([PYTHON, "-c", code, "run", "-np", "1", "true"], capture_output=True, text=True)
    status, handler, *names = result.stdout.split()
    assert (status, handler) == ("0", "<lambda>")
    assert len(names) > 2 and all(name.startswith("rondel-") for name in names), names


def test_the_launcher_does_not_import_torch():
    code = "import sys, horovod.runner.launch, rondel.launch.agent; sys.exit('torch' in sys.modules)"
    assert subprocess.run([PYTHON, "-c", code]).returncode == 0
