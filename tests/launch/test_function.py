import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import horovod


def test_results_come_in_rank_order_from_any_thread(capsys):
    big = os.urandom(9 << 20)

    def work(a, b):
        print("hello")
        return int(os.environ["HOROVOD_RANK"]) * a + b, big

    with ThreadPoolExecutor() as pool:
        results = pool.submit(horovod.run, work, (10,), {"b": 1}, num_proc=3, use_gloo=True).result()
    assert results == [(1, big), (11, big), (21, big)]
    assert "[2]<stdout>:hello\n" in capsys.readouterr().out


def test_old_spellings_win_and_warn():
    with pytest.warns(DeprecationWarning, match="np is deprecated") as caught:
        assert horovod.run(lambda: os.environ["WORLD_SIZE"], np=2, num_proc=5) == ["2", "2"]
    assert caught[0].filename == __file__


def test_a_failed_rank_is_a_runtime_error():
    with pytest.raises(RuntimeError, match="rank 1 on localhost exited with status 1"):
        horovod.run(lambda: 1 / (1 - int(os.environ["RANK"])), num_proc=2)


@pytest.mark.parametrize("wrong", [{"hosts": "a:1", "hostfile": "f"}, {"use_gloo": True, "use_mpi": True}])
def test_arguments_that_exclude_each_other_are_a_value_error(wrong):
    with pytest.raises(ValueError, match="exclude each other"):
        horovod.run(print, **wrong)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"slots": 0}, "--slots-per-host"),
        ({"reset_limit": -1}, "--reset-limit"),
        ({"start_timeout": -1}, "--start-timeout"),
        ({"ssh_port": 0}, "--ssh-port"),
        ({"ssh_identity_file": "absent"}, "the ssh key absent"),
        ({"mpi_args": "'"}, "--mpi-args"),
        ({"host_discovery_script": ""}, "--host-discovery-script is empty"),
        ({"min_num_proc": 3, "max_num_proc": 2}, "-np 3 must lie between"),
        ({"min_num_proc": 1, "cooldown_range": (9, 2)}, "the shorter time first"),
    ],
)
def test_an_argument_is_checked_as_its_flag_is(wrong, said):
    with pytest.raises(ValueError, match=said):
        horovod.run(print, **wrong)


def test_interfaces_and_an_output_directory_reach_the_job(tmp_path):
    def show():
        print(os.environ["HOROVOD_GLOO_IFACE"])

    horovod.run(show, network_interfaces=["lo", "ib0"], output_filename=tmp_path)
    assert (tmp_path / "rank.0/stdout").read_text() == "[0]<stdout>:lo,ib0\n"


def test_a_script_runs_its_own_and_its_neighbours_functions_and_gets_ctrl_c(tmp_path):
    (tmp_path / "model.py").write_text("def answer(): return 42")
    (tmp_path / "main.py").write_text(
        "import horovod, model, os, signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def interrupt(pid): os.kill(pid, signal.SIGINT); time.sleep(600)\n"
        "print(horovod.run(model.answer))\n"
        "try: horovod.run(interrupt, [os.getpid()])\n"
        "except KeyboardInterrupt: print('interrupted')\n"
    )
    result = subprocess.run(
        [sys.executable, tmp_path / "main.py"], capture_output=True, text=True, timeout=60
    )
    assert result.stdout == "[42]\ninterrupted\n", result.stderr


def test_functions_run_on_other_hosts(cluster):
    code = "import horovod, os; print(horovod.run(lambda: os.uname()[1], np=2, hosts='node2:1,node3:1'))"
    assert cluster.run("node1", "python", "-c", code, check=True).stdout == "['node2', 'node3']\n"
