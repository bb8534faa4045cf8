"""`dist.init_process_group("rondel")` needs no other argument. tests/bootstrap has srun and mpirun."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd

SCRIPT = [sys.executable, str(Path(__file__).with_name("script.py"))]
RONDEL = [sys.executable, "-m", "rondel", "run", "-np", "2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TWO = ["rank 0 of 2: 3", "rank 1 of 2: 3"]


def output(*command, **env):
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def results(text):
    return sorted(re.findall(r"rank \d of .*", text))


@pytest.fixture(scope="module")
def under_rondel_run(tmp_path_factory):
    return output(*RONDEL, *SCRIPT, "stall", tmp_path_factory.mktemp("stall") / "over")


def test_a_script_starts_twice_under_rondel_run(under_rondel_run):
    assert results(under_rondel_run) == TWO


def test_a_script_starts_twice_under_torchrun():
    assert results(output(*TORCHRUN, "--no-python", *SCRIPT)) == TWO


def test_a_script_starts_its_own_ranks(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    assert results(output(*SCRIPT, "spawn", tmp_path / "store", **master)) == TWO


def test_the_entry_point_spares_the_import_and_leaves_other_backends_as_they_were():
    program = """if True:
        import sys, torch, torch.distributed as dist
        print(*sorted(name[7:] for name in sys.modules if name.startswith("rondel.")))
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        assert dist.is_backend_available("rondel") and "RONDEL" not in dist.Backend._plugins
        assert type(dist.Backend._plugins) is dict and handlers["env"].__module__.startswith("torch.")
        try:
            dist.init_process_group("gloo")
        except ValueError as error:
            print("RANK expected" in str(error))
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD.name())
        dist.destroy_process_group()
        import torch._dynamo
        assert "RONDEL" not in dist.Backend._plugins
        dist.init_process_group("rondel")
        dist.all_reduce(tensor := torch.tensor(4.0), dist.ReduceOp.AVG)
        print(dist.group.WORLD.name(), dist.get_world_size(), tensor.item())
        assert dist.get_backend() == dist.Backend.RONDEL == "rondel"
        assert handlers["env"].__module__.startswith("torch.")
    """
    lines = output(sys.executable, "-c", program).splitlines()
    assert [line for line in lines if not line.startswith("[Gloo]")] == [
        "backend compat compat.adoption compat.registration errors settings text text.messages",
        "True",
        "gloo",
        "rondel 1 4.0",
    ]


def test_the_timeout_ends_a_call_on_all_ranks_and_names_the_late_one(under_rondel_run):
    errors = sorted(re.findall(r"(\d) got: (.*)", under_rondel_run))
    assert [rank for rank, _ in errors] == ["0", "1"]
    for _, text in errors:
        assert re.search(r"timed out after 1 s in allreduce at script.py:\d+, waiting for rank 1\.", text)


def test_ranks_may_be_numbered_unlike_those_of_hvd(ranks, transport):
    def run():
        import rondel.backend  # noqa: F401

        dist.init_process_group("rondel", rank=(hvd.rank() + 1) % 3, world_size=3)
        mine, everyone = torch.tensor([hvd.rank()]), list(torch.zeros(3, 1, dtype=torch.int64))
        dist.all_gather(everyone, mine)
        if (pair := dist.new_group([0, 2])) != dist.GroupMember.NON_GROUP_MEMBER:
            dist.send(mine, 2, pair) if dist.get_rank() == 0 else dist.recv(mine, 0, pair)
        dist.barrier()
        dist.destroy_process_group()
        return torch.cat(everyone).tolist(), mine.item()

    assert ranks(3, transport).run(run) == [([2, 0, 1], 0), ([2, 0, 1], 2), ([2, 0, 1], 2)]


def test_ranks_that_do_not_fit_the_job_are_refused(ranks):
    def run():
        import rondel.backend  # noqa: F401

        with pytest.raises(ValueError, match="no process took ranks 1-2"):
            dist.init_process_group("rondel", rank=0, world_size=3)
        with pytest.raises(
            ValueError, match=r"2 ranks was asked for, but hvd.init\(\) has formed a job of 3"
        ):
            dist.init_process_group("rondel", store=dist.HashStore(), rank=0, world_size=2)
        dist.init_process_group("rondel", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(tensor := torch.ones(1))
        dist.destroy_process_group()
        return tensor.item(), hvd.allreduce(tensor, op=hvd.Sum).item()

    assert ranks(3, "shm").run(run) == [(1, 3)] * 3


def test_a_subgroup_of_another_backend_can_use_rondel(ranks):
    def run():
        import rondel.backend  # noqa: F401

        dist.init_process_group("gloo")
        dist.all_reduce(tensor := torch.ones(1), group=(group := dist.new_group(backend="rondel")))
        dist.barrier()
        dist.destroy_process_group()
        return group.name(), tensor.item()

    assert ranks(2, "shm").run(run) == [("rondel", 2)] * 2
