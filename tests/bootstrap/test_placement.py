import os
import random

import pytest

from rondel.bootstrap import placement, slurm
from rondel.bootstrap.placement import Placement
from rondel.errors import StartError
from rondel.text import tables

STEP = "SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=6 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NTASKS=9"
TORCHRUN = "TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=1"


@pytest.fixture
def given(monkeypatch):
    return lambda text: monkeypatch.setattr(os, "environ", dict(word.split("=") for word in text.split()))


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        ("", ("alone", 0, 1, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290", ("alone", 0, 1, 1)),
        (STEP, ("srun", 6, 7, 1)),
        (f"{STEP} SLURM_NODEID=1 SLURM_PROCID=2", ("srun", 2, 7, 2)),
        (f"{STEP} PMI_RANK=6 PMI_SIZE=7 PMI_FD=9", ("srun", 6, 7, 1)),
        (f"{STEP} RANK=0 WORLD_SIZE=1", ("srun", 6, 7, 1)),
        (f"{STEP} RANK=13 WORLD_SIZE=14", ("env", 13, 14, None)),
        (f"{STEP} {TORCHRUN}", ("torchrun", 1, 4, 2)),
        (f"{STEP} {OPEN_MPI}", ("Open MPI", 2, 3, 1)),
        (f"{OPEN_MPI} {TORCHRUN}", ("torchrun", 1, 4, 2)),
        (f"{STEP} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ("MPICH", 1, 2, 2, 1)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2", ("MVAPICH", 1, 2, None)),
        ("PALS_RANKID=3 PMI_SIZE=4 PALS_LOCAL_SIZE=2", ("PALS", 3, 4, 2)),
        (f"{TORCHRUN} {STEP} RONDEL_STORE=x HOROVOD_RANK=5 HOROVOD_SIZE=6", ("rondel", 5, 6, None)),
        ("RANK=1 WORLD_SIZE=2", ("env", 1, 2, None)),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=-1", ("env", 1, 2, None)),
        (f"{STEP} FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 PMI_RANK=3", ("Flux", 3, 4, None, 1)),
    ],
)
def test_the_innermost_launcher_gives_all_values(given, variables, want):
    given(variables)
    assert placement.launched() == Placement(*want)


@pytest.mark.parametrize(
    "mark",
    ["PMIX_RANK=0", "JSM_NAMESPACE_RANK=2", "ALPS_APP_PE=1", "_CONDOR_PROCNO=1", "JOB_COMPLETION_INDEX=1"],
)
def test_a_task_of_an_unknown_launcher_says_that_it_runs_alone(given, mark, capsys):
    given(f"{mark} RANK=0 WORLD_SIZE=1")
    assert placement.launched().size == 1 and not capsys.readouterr().err
    given(mark)
    assert placement.launched().size == 1
    assert f"runs alone, though {mark} suggests a launcher" in capsys.readouterr().err


def test_variables_that_only_look_like_a_launchers_are_passed_over(given, capsys):
    given("LORA_RANK=8 LOCAL_RANK=0 SLURM_PROCID=0 SLURM_ARRAY_TASK_ID=3 MY_RANK=first")
    assert placement.launched().size == 1 and not capsys.readouterr().err
    given("NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=2")  # from Lightning's own start
    assert placement.launched().size == 1 and not capsys.readouterr().err


def test_an_incomplete_launcher_is_passed_over_aloud(given, capsys):
    given(f"{STEP} PALS_RANKID=3")
    assert placement.launched().launcher == "srun"
    assert "PALS_RANKID is set, but PMI_SIZE is not" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("RANK=x WORLD_SIZE=2", "RANK='x'"),
        ("RANK=-1 WORLD_SIZE=2", "RANK='-1'"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2"),
        ("PALS_RANKID=1 PALS_LOCAL_SIZE=2", "--env PMI_SIZE="),
    ],
)
def test_a_bad_variable_is_named(given, variables, words):
    given(variables)
    with pytest.raises(StartError, match=words):
        placement.launched()


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        ("", None),
        (
            "SLURM_JOB_NODELIST=z,n[09-11] SLURM_TASKS_PER_NODE=2(x3),1",
            [("z", 2), ("n09", 2), ("n10", 2), ("n11", 1)],
        ),
        (
            "SLURM_HET_SIZE=2 SLURM_JOB_NODELIST_HET_GROUP_0=a SLURM_TASKS_PER_NODE_HET_GROUP_0=1 "
            "SLURM_JOB_NODELIST_HET_GROUP_1=b[1-2] SLURM_TASKS_PER_NODE_HET_GROUP_1=4(x2)",
            [("a", 1), ("b1", 4), ("b2", 4)],
        ),
    ],
)
def test_an_allocation_pairs_hosts_with_counts(given, variables, want):
    given(variables)
    assert placement.slurm_allocation() == want


@pytest.mark.parametrize("hosts", ["n[1-2", "n[2-1]", "n[a-b]", "n[]", "a;b", "n[1-999999999]", "a,b,c"])
def test_a_bad_host_list_is_quoted(given, hosts):
    given(f"SLURM_JOB_NODELIST={hosts} SLURM_TASKS_PER_NODE=1(x2)")
    with pytest.raises(StartError) as raised:
        placement.slurm_allocation()
    assert repr(hosts) in str(raised.value)


@pytest.mark.parametrize("counts", ["", "2(3)", "2,", "x", "1(x999999999)"])
def test_bad_task_counts_are_quoted(counts):
    with pytest.raises(StartError) as raised:
        slurm.expand_counts(counts)
    assert repr(counts) in str(raised.value)


def test_host_lists_expand_as_slurm_expands_them(cluster):
    draw = random.Random(0)

    def span():
        low, width = draw.choice([0, 7, 9, 98]), draw.randint(1, 4)
        return draw.choice([f"{low:0{width}}", f"{low:0{width}}-{low + draw.randint(0, 3):0{width}}"])

    def item():
        brackets = [",".join(span() for _ in range(draw.randint(1, 3))) for _ in range(draw.randint(0, 4))]
        return "".join(f"{draw.choice(['n', 'gpu-a-', 'r1c'])}[{each}]" for each in brackets) or "login-1"

    text = ",".join(["n[008-010,12],gpu7,b[3,1],a", *(item() for _ in range(60))])
    want = cluster.run("node1", "scontrol", "show", "hostnames", text, check=True).stdout.split()
    assert len(want) > 500 and slurm.expand_hosts(text) == want


@pytest.mark.parametrize(
    "names", [["n1", "n2", "n3"], ["fd77::2"], ["a,b", "odd[name"], ["@group", "x!y"], [""]]
)
def test_any_host_name_can_go_into_a_message(names):
    folded = tables.fold_hosts(names)
    assert folded == "n[1-3]" or all(name in folded for name in names)
