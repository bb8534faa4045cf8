"""RONDEL_ADOPT=1 runs scripts that name Gloo or NCCL on rondel. `make frameworks` has real frameworks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rondel.backend
from rondel.bootstrap import torch_variables

SCRIPT = Path(__file__).with_name("unedited.py")
HINT = "`rondel run --adopt` runs it on rondel"


def run(*arguments):
    command = [sys.executable, "-m", "rondel", "run", "-np", "2", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = [line.partition("<stdout>:")[2] for line in done.stdout.splitlines() if "[Gloo]" not in line]
    return lines, done.stderr


def test_groups_run_on_rondel_under_the_names_that_they_asked_for():
    names = ["gloo", "nccl", "cpu:gloo,cuda:nccl", "undefined", "rondel"]
    lines, errors = run("--adopt", SCRIPT, *names, "fake")
    assert lines[:-1] == [f"{name} on rondel, {name} on rondel, gloo on rondel: 1.5" for name in names]
    assert "rondel" not in lines[-1] and 'a "fake" group stays with torch' in errors
    assert "Warning" not in errors and HINT not in errors


def test_without_the_flag_a_job_stays_on_gloo_and_is_told_once():
    lines, errors = run(SCRIPT, "gloo")
    assert lines == ["gloo on gloo, gloo on gloo, gloo on gloo: 1.5"] and errors.count(HINT) == 1


@pytest.mark.parametrize("gpus", ["nccl", "shared gpu"])
def test_an_adopted_nccl_group_trains_on_cuda_tensors(ranks, gpus):
    def train():
        device = torch.device("cuda", torch.cuda.current_device())
        dist.init_process_group("nccl", device_id=device)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
        model(torch.tensor([dist.get_rank() + 1.0], device=device)).backward()
        dist.all_reduce(total := torch.ones(1, device=device), group=dist.new_group())
        dist.all_reduce(on_cpu := torch.ones(1))
        dist.barrier(device_ids=[device.index])
        names = dist.get_backend(), dist.group.WORLD.name()
        dist.destroy_process_group()
        return *names, round(model.module.weight.grad.item(), 5), total.item(), on_cpu.item()

    def adopted():
        from rondel.backend import start
        from rondel.compat import adoption

        c10d, handlers = (
            dist.distributed_c10d,
            sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers,
        )
        torchs = c10d._new_process_group_helper, handlers["env"]
        adoption.adopt(start.rendezvous)
        try:
            return train()
        finally:  # other tests share these ranks
            c10d._new_process_group_helper, handlers["env"] = torchs

    assert ranks(3, gpus).run(adopted) == [("nccl", "rondel", 2, 3, 3)] * 3


def added(monkeypatch, variables, command="python train.py", accelerators=1):
    given = dict(each.split("=") for each in variables.split())
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(given))
        patch.setattr(sys, "orig_argv", command.split())
        patch.setattr(torch.accelerator, "device_count", lambda: accelerators)
        torch_variables.export()
        return dict(os.environ.items() - given.items())


STEP = (
    "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NODEID=0 "
    "SLURM_STEP_NODELIST=n[08-09] SLURM_STEP_TASKS_PER_NODE=2,1"
)


def test_tasks_of_srun_get_torchruns_variables(monkeypatch):
    got = added(monkeypatch, STEP)
    assert got.pop("MASTER_PORT") != added(monkeypatch, f"{STEP} SLURM_STEP_ID=1")["MASTER_PORT"]
    want = {"RANK": "1", "WORLD_SIZE": "3", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "n08"}
    assert got == want and "MASTER_ADDR" not in added(monkeypatch, f"{STEP} MASTER_ADDR=n09")


@pytest.mark.parametrize(
    ("variables", "command"),
    [
        ("NODE_RANK=1", "python train.py"),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", "python train.py"),
        (f"{STEP} RANK=5 WORLD_SIZE=6 LOCAL_RANK=2", "python train.py"),
        (f"{STEP} SUBMITIT_EXECUTOR=slurm", "python -u -m submitit.core._submit"),
        (STEP, "python -m torch.distributed.run train.py"),
        ("JOB_COMPLETION_INDEX=1", "python /usr/bin/torchrun train.py"),
    ],
)
def test_other_processes_get_none(monkeypatch, capsys, variables, command):
    assert added(monkeypatch, variables, command) == {} and not capsys.readouterr().err


def test_accelerate_is_sent_to_the_cpu_only_by_a_rank_that_has_no_accelerator(monkeypatch):
    for variables in "RANK=1 WORLD_SIZE=2", f"{STEP} SUBMITIT_EXECUTOR=slurm":
        assert added(monkeypatch, variables, accelerators=0) == {"ACCELERATE_USE_CPU": "true"}
    assert added(monkeypatch, "", accelerators=0) == {}  # it may go on to submit a job for GPUs


def test_a_task_of_an_unknown_launcher_is_told_though_its_framework_makes_no_group(monkeypatch, capsys):
    assert added(monkeypatch, "AWS_BATCH_JOB_NODE_INDEX=1", "python train.py accelerate") == {}
    assert "runs alone, though AWS_BATCH_JOB_NODE_INDEX=1" in capsys.readouterr().err


def test_a_gpu_rank_is_told_that_frameworks_need_its_local_rank(monkeypatch, capsys):
    assert added(monkeypatch, "RANK=1 WORLD_SIZE=2") == {} and "set LOCAL_RANK=0" in capsys.readouterr().err


def test_a_wrong_value_is_named(monkeypatch, capsys):
    monkeypatch.setenv("RONDEL_ADOPT", "sure")
    assert not rondel.backend._adopts() and "RONDEL_ADOPT='sure' is not known" in capsys.readouterr().err
