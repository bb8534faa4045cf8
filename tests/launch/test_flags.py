"""From a command line to a job, with no process started."""

import argparse
import os
import random
import shlex
import sys

import pytest

from horovod.runner.launch import run_commandline
from rondel import cli
from rondel.launch import flags
from rondel.launch.plan import plan

NOT_NEEDED = """
    --gloo, --jsrun, --mpi, --disable-cache, --timeline-mark-cycles, --no-timeline-mark-cycles,
    --log-level DEBUG, --log-with-timestamp, --log-without-timestamp, --log-hide-timestamp,
    --no-log-hide-timestamp, --fusion-threshold-mb 0, --cycle-time-ms 3.5, --cache-capacity 0,
    --hierarchical-allreduce, --no-hierarchical-allreduce, --hierarchical-allgather,
    --no-hierarchical-allgather, --torus-allreduce, --no-torus-allreduce, --autotune, --no-autotune,
    --autotune-log-file f, --autotune-warmup-samples 1, --autotune-steps-per-sample 1,
    --autotune-bayes-opt-max-samples 1, --autotune-gaussian-process-noise 0.5, --mpi-threads-disable,
    --no-mpi-threads-disable, --mpi-args='-mca pml ob1', --binding-args='-bind-to core', --num-nccl-streams 2,
    --thread-affinity 1, --gloo-timeout-seconds 9, --max-np 4, --max-num-proc 4, --reset-limit 0,
    --elastic-timeout 5, --blacklist-cooldown-range 1 10
"""


@pytest.fixture(autouse=True)
def _no_allocation(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "LSB_"))]:
        monkeypatch.delenv(name)


def job(line):
    return plan(flags.parse(shlex.split(line)))


def test_each_flag_that_is_not_needed_says_so_in_one_line_and_changes_nothing(capsys):
    for flag in NOT_NEEDED.split(","):
        assert job(f"-np 2 {flag} python x") == job("-np 2 python x")
        (line,) = capsys.readouterr().err.splitlines()
        assert "not needed, because" in line


def test_flags_become_the_ranks_variables():
    made = job(
        "-np 1 --timeline-filename t.json --no-stall-check --stall-check-warning-time-seconds 5 --tcp "
        "--stall-check-shutdown-time-seconds=0 --start-timeout 600 --network-interface a,b "
        "--network-interfaces c --adopt --mpi-args='-x NCCL_DEBUG=INFO -x PATH' x"
    )
    assert made.start_timeout == 600
    assert made.variables == {
        "HOROVOD_TIMELINE": "t.json",
        "HOROVOD_STALL_CHECK_DISABLE": "1",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "5",
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "0",
        "HOROVOD_START_TIMEOUT": "600",
        "HOROVOD_GLOO_IFACE": "a,b,c",
        "NCCL_SOCKET_IFNAME": "a,b,c",
        "RONDEL_ADOPT": "1",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "INFO",
    }


@pytest.mark.parametrize(
    ("line", "hosts", "command"),
    [
        ("-np 1 python t.py --log -h --auto -np 9", ["localhost"], "python t.py --log -h --auto -np 9"),
        ("--num-p=2 -- -odd", ["localhost"] * 2, "-odd"),
        ("-Hlocalhost:1, localhost:2 python", ["localhost"] * 3, "python"),
        ("--slots 2 -H localhost python", ["localhost"] * 2, "python"),
        ("-np 1 A=b python", ["localhost"], "env A=b python"),
        ("--standalone --nproc_per_node=2 -m a.b -m 1", ["localhost"] * 2, f"{sys.executable} -m a.b -m 1"),
        ("--nproc-per-node cpu x", ["localhost"] * len(os.sched_getaffinity(0)), "x"),
        ("--nproc-per-node 2 -H localhost:9,127.0.0.1 x", ["localhost"] * 2 + ["127.0.0.1"] * 2, "x"),
        ("--nnodes=1 -H localhost:2,127.0.0.1 x", ["localhost"] * 2, "x"),
    ],
)
def test_the_command_begins_at_the_first_word_that_is_no_option(line, hosts, command):
    assert (job(line).hosts, job(line).command) == (hosts, command.split())


@pytest.mark.parametrize(
    ("mode", "text", "python"), [(0o644, "#!/bin/sh", True), (0o755, "", True), (0o755, "#!/bin/sh", False)]
)
def test_a_script_gets_python_unless_it_runs_by_itself(mode, text, python, tmp_path):
    (tmp_path / "t.py").write_text(text)
    (tmp_path / "t.py").chmod(mode)
    assert job("-np 1 ./t.py a").command == [*[sys.executable] * python, "./t.py", "a"]
    assert job("-np 1 t.py").command == [sys.executable, "t.py"]


def test_flags_beat_the_config_file_wherever_they_stand(tmp_path, capsys):
    (tmp_path / "c.yaml").write_bytes(
        b"\xef\xbb\xbfcontroller: gloo\r\nautotune:\r\nparams:\r\n  cycle_time_ms: 2\r\n  colour: red\r\n"
        b"timeline:\r\n  filename: from-file  # trace\r\n"
        b"stall_check:\r\n  enabled: false\r\n  warning_time_seconds: 120\r\n"
    )
    for line in ("--stall-check --config-file c.yaml", "--config-file c.yaml --stall-check"):
        assert job(f"-np 1 --timeline-filename t {line} x").variables == {
            "HOROVOD_TIMELINE": "t",
            "HOROVOD_STALL_CHECK_DISABLE": "0",
            "HOROVOD_STALL_CHECK_TIME_SECONDS": "120",
        }
    assert "ignoring unknown params.colour" in capsys.readouterr().err


def test_any_spelling_of_a_config_file_gives_the_same_settings(tmp_path):
    rng = random.Random(0)
    layouts = [
        "stall_check:\n  enabled: {0}\n  warning_time_seconds: {1}  # a:b\ntimeline:\n  filename: {2}\n",
        "---\ntimeline: {{filename: {2}}}\nstall_check: {{warning_time_seconds: {1}, enabled: {0}}}",
        '{{"stall_check":{{"enabled":{0},"warning_time_seconds":{1}}},"timeline":{{"filename":{2}}}}}',
        "x: &x\n enabled: {0}\n warning_time_seconds: 1\nparams:\n"
        "stall_check:\n <<: *x\n warning_time_seconds: {1}\ntimeline:\n filename: {2}\n mark_cycles: ~",
    ]
    for _ in range(200):
        enabled, seconds = rng.randrange(2), rng.randrange(1, 999)
        switch = rng.choice([["false", "No", "off", "0", "'false'"], ["true", "yes", "ON", "1"]][enabled])
        number = rng.choice(["{}", "0{}", "{:05}", "{}.0", "'{}'", "+{}", "{:#x}", "{}e0"]).format(seconds)
        name = rng.choice(["t.json", "007", "1.10", "no", "2024-01-01", "2024-13-45", "é"])
        text = rng.choice(layouts).format(switch, number, name).replace("\n", rng.choice(["\n", "\r\n"]))
        (tmp_path / "c.yaml").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        got = flags.parse(["--config-file", "c.yaml", "x"])
        assert (got.stall_check, got.stall_check_warning_time_seconds) == (enabled, seconds), text
        assert got.timeline_filename == name, text


@pytest.mark.parametrize(
    ("line", "file", "said"),
    [
        ("x", "", "say how many ranks"),
        ("-np 2", "", "no command"),
        ("-np 0 x", "", "'0' is not a whole number from 1"),
        ("--nproc-per-node many x", "", "'many' is not a whole number"),
        ("--nnodes 2 --nproc-per-node 2 x", "", "--nnodes 2 needs more hosts than 1"),
        ("--nproc-per-node 2 --node_rank 1 x", "", "--node_rank is not needed: start the launcher once"),
        ("--nproc-per-node 2 --rdzv-endpoint=a:1 x", "", "set RONDEL_ADOPT=1"),
        ("--nproc-per-node 2 --host-discovery-script s x", "", "Drop --nproc-per-node"),
        ("-np 1 --bogus x", "", "--bogus"),
        ("-np 1 --cycle-time-ms=-1 x", "", "'-1' is not a number of 0 or more"),
        ("-np 1 --gloo --mpi x", "", "exclude each other"),
        ("-H a --hostfile f x", "", "exclude each other"),
        ("-np 1 -H '' x", "", "-H: names no host"),
        ("--hostfile absent x", "", "absent: cannot be read"),
        ("--hostfile f x", "a slots=1\nb slots=?", "f: line 2: 'b' has '?' slots"),
        ("-np 1 --min-np 2 x", "", "-np 1 must lie between --min-np (2)"),
        ("-np 3 --min-np 1 -H a:2 x", "", "3 ranks need more than the 2 slots"),
        ("-np 1 --host-discovery-script '' x", "", "--host-discovery-script is empty"),
        ("-np 1 --min-np 1 --blacklist-cooldown-range 9 2 x", "", "the shorter time first"),
        ("-np 1 --checkpoint-dir= x", "", "--checkpoint-dir is empty"),
        ("-np 1 --config-file f x", "params:\n\tx: 1", "f: is not valid YAML at line 2"),
        ("-np 1 --config-file f x", "controller: nccl", "f: line 1: controller: 'nccl' is not gloo or mpi"),
        ("-np 1 --config-file f x", "- a", "f: must hold sections"),
        ("-np 1 --config-file f x", "params: {cache_capacity: -4}", "f: line 1: params.cache_capacity: '-4'"),
        ("-np 1 --config-file f x", "stall_check: {enabled: maybe}", "'maybe' is not true or false"),
        ("-np 1 --config-file f x", "timeline:\n  filename: [a]", "line 2: timeline.filename: it takes one"),
        (
            "-np 1 --config-file f x",
            "timeline: {}\nparams:\ntimeline: {}",
            "line 3: timeline was given at line 1",
        ),
        (
            "-np 1 --config-file f x",
            "logging:\n level: a\n level: b",
            "line 3: logging.level was given at line 2",
        ),
        ("-np 1 --config-file f x", "stall_check:\n  warning_time_seconds:120", "line 2: put a plain space"),
        ("-np 1 --config-file f x", "logging:\n  level:a\n  with_timestamp: no", "line 2: put a plain space"),
        ("-np 1 --config-file f x", "params: {cache_capacity:4}", "line 1: put a plain space"),
        ("-np 1 --config-file f x", "controller:\xa0mpi", "line 1: put a plain space"),
        ("--hostfile f x", "a\n10.77.0.1 node1", "f: line 2: '10.77.0.1 node1' has an address and a name"),
    ],
)
def test_a_usage_error_names_its_cause(line, file, said, tmp_path, capsys):
    (tmp_path / "f").write_bytes(file.encode())
    assert cli.main(["run", *shlex.split(line)]) == 2
    assert said in capsys.readouterr().err


def test_an_allocation_supplies_what_the_line_leaves_out(monkeypatch, capsys):
    monkeypatch.setattr("rondel.launch.hosts.is_local", lambda name: name in ("n09", "localhost"))
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[09-11],gpu")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "2(x3),1")

    def where(line):
        return " ".join(job(line).hosts), job(line).through_srun

    assert where("x") == ("n09 n09 n10 n10 n11 n11 gpu", True)
    assert where("-np 3 x") == ("n09 n09 n10", True)
    assert where("-np 2 x") == ("n09 n09", False)
    assert where("--nproc-per-node 3 --nnodes 2 x") == ("n09 n09 n09 n10 n10 n10", True)
    assert where("--standalone --nproc-per-node 3 x") == ("n09 n09 n09", False)
    assert capsys.readouterr().err == ""
    assert where("-np 8 x") == (" ".join(["localhost"] * 8), False)
    assert "fewer than 8 tasks, so all ranks run on this host" in capsys.readouterr().err
    assert where("-H n10,gpu x") == ("n10 gpu", True)
    assert where("-H n10,gpu -p 2222 x") == ("n10 gpu", False)
    assert where("-H n10,elsewhere x") == ("n10 elsewhere", False)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert where("-np 3 x") == ("localhost localhost localhost", False)
    with pytest.raises(flags.UsageError, match="either srun or rondel run"):
        job("x")


def test_an_lsf_job_supplies_its_hosts(monkeypatch):
    monkeypatch.setattr("rondel.launch.hosts.is_local", lambda name: False)
    monkeypatch.setenv("LSB_MCPU_HOSTS", "a 2 b 1 ")
    assert job("x").hosts == ["a", "a", "b"]
    monkeypatch.setenv("LSB_MCPU_HOSTS", "a 32 b 32 c 64")
    assert job("-np 4 x").hosts == ["a", "b", "c", "c"]
    assert job("--nproc-per-node 2 x").hosts == list("aabbcc")
    assert job("-np 2 -H a:2,b:2 x").hosts == ["a", "a"]


@pytest.mark.parametrize(("flag", "said"), [("-v", "0.28.1\n"), ("-cb", "[X] PyTorch"), ("-h", "--hostfile")])
def test_horovodrun_answers_questions_without_a_job(flag, said, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["horovodrun", flag])
    with pytest.raises(SystemExit) as end:
        run_commandline()
    assert (end.value.code, said in capsys.readouterr().out) == (0, True)


@pytest.mark.parametrize(("library", "mark"), [("cuda", "X"), ("hip", "X"), ("cpu", " ")])
def test_check_build_finds_nccl_in_cuda_and_rocm_builds(library, mark, tmp_path, monkeypatch, capsys):
    from rondel.cli import run

    (tmp_path / "lib").mkdir()
    (tmp_path / f"lib/libtorch_{library}.so").touch()
    monkeypatch.setattr(run.importlib.util, "find_spec", lambda _: argparse.Namespace(origin=tmp_path / "x"))
    run.main(["--check-build"])
    assert f"[{mark}] NCCL" in capsys.readouterr().out
