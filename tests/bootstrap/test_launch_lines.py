"""Each way to start a job gives, through both APIs, the weights of one process."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml

from bootstrap import train

EXAMPLE = Path(__file__).parents[2] / "examples/train.sbatch"
APIS = ["horovod", "backend"]
# `sbatch --wait` sleeps up to 32 s.
AWAIT = " >id && while squeue -h -j $(cat id) | grep -q .; do sleep 0.2; done"
LINES = {
    "addresses": (
        3,
        "horovodrun -np 3 -H10.77.0.1:1,10.77.0.2:1,10.77.0.3:1 -p 12345 python train.py $ARGUMENTS",
    ),
    "hosts in sbatch": (
        2,
        "HOSTS=node2:1,node3:1 sbatch --parsable -w node2,node3 -n2 --wrap 'horovodrun -np $SLURM_NTASKS "
        "-H $HOSTS --gloo --network-interface ib0 python -u train.py $ARGUMENTS'" + AWAIT,
    ),
    "hostfile": (
        2,
        "printf 'node2 slots=1\\nnode3 slots=1\\n' >hosts; "
        "horovodrun -np 2 --hostfile hosts python train.py $ARGUMENTS",
    ),
    "allocation": (3, "salloc -N2 -n3 rondel run python train.py $ARGUMENTS"),
    "srun in the example": (
        2,
        "sbatch --parsable --ntasks-per-node=1 --cpus-per-task=1 $EXAMPLE $ARGUMENTS" + AWAIT,
    ),
    "Open MPI": (4, "mpirun -x PATH -np 4 -H node1:2,node2:2 python train.py $ARGUMENTS"),
    # Warm ranks do not inherit Hydra's socket, so these meet in the second way, by Intel MPI's job name.
    "MPICH": (2, "I_MPI_HYDRA_UUID=1 mpiexec.hydra -np 2 -hosts node1,node2 python train.py $ARGUMENTS"),
    "torchrun": (
        2,
        "srun -w node1,node2 $WARM $(command -v torchrun) --nnodes 2 "
        "--rdzv-backend c10d --rdzv-endpoint node1:29400 train.py $ARGUMENTS",
    ),
}


def write_script(warm, folder):
    script = [*warm, train.__file__]
    (folder / "train.py").write_text(f"import os, sys; os.execv({script[0]!r}, {script} + sys.argv[1:])")


def train_with(cluster, warm, name, folder):
    line = LINES[name][1]
    apis = APIS[:: (-1) ** list(LINES).index(name)]  # each API is sometimes the first
    write_script(warm, folder)
    env = {"ARGUMENTS": f". {' '.join(apis)}", "EXAMPLE": str(EXAMPLE), "WARM": " ".join(warm)}
    done = cluster.run("node1", "sh", "-c", line, cwd=folder, env=env)
    logs = "".join(path.read_text() for path in folder.glob("*.out"))
    return done.returncode, done.stdout + done.stderr + logs, folder


@pytest.fixture(scope="module")
def jobs(cluster, warm, request, tmp_path_factory):
    """The selected lines, three at a time, so that no core is idle while a launcher starts or ends."""
    names = [
        item.callspec.params["name"]
        for item in request.session.items
        if "jobs" in item.fixturenames and item.module is request.module
    ]
    with ThreadPoolExecutor(3) as pool:
        ended = {
            name: pool.submit(train_with, cluster, warm, name, tmp_path_factory.mktemp("job"))
            for name in names
        }
    return ended, cluster.leftovers()


@pytest.mark.parametrize("name", LINES)
def test_the_line_gives_the_weights_of_one_process(jobs, name):
    (size, line), (ended, leftovers) = LINES[name], jobs
    if line.startswith("mpi") and not shutil.which(line.split()[0]):
        pytest.skip(f"{name} is not installed")
    status, output, folder = ended[name].result()
    assert status == 0 and "srun: error" not in output, output
    assert f"rondel: {size} ranks on {3 if name == 'addresses' else 2} hosts" in output
    check(folder, APIS, size)
    assert leftovers == []


def test_the_command_of_the_kubernetes_job_gives_the_weights_of_one_process(cluster, warm, tmp_path):
    page = (EXAMPLE.parents[1] / "docs/kubernetes.md").read_text()
    _, job = yaml.safe_load_all(page.split("```")[1].removeprefix("yaml"))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    line = container["args"][0].replace("train-0.train", "node1").replace("auto", "1")
    line = line.replace("torchrun", f"{' '.join(warm)} $(command -v torchrun)") + f" . {' '.join(APIS)}"
    write_script(warm, tmp_path)
    pods = [
        cluster.start(
            host, *container["command"], line, cwd=tmp_path, env={"JOB_COMPLETION_INDEX": str(index)}
        )
        for index, host in enumerate(["node1", "node2"])
    ]
    output = [pod.communicate(timeout=120) for pod in pods]
    assert [pod.returncode for pod in pods] == [0, 0], output
    check(tmp_path, APIS, 2)


def test_the_docs_show_the_example_batch_file():
    assert EXAMPLE.read_text() in (EXAMPLE.parents[1] / "docs/slurm.md").read_text()


def test_ranks_from_torch_multiprocessing_give_the_weights_of_one_process(cluster, warm, tmp_path):
    cluster.run("node1", *warm, train.__file__, tmp_path, "spawn", check=True)
    check(tmp_path, ["backend"], 2)


def check(folder, apis, size):
    names = sorted(path.stem for path in folder.glob("*.pt"))
    assert names == sorted(f"{api}-{rank}" for api in apis for rank in range(size))
    want = train.one_process()
    for name in names:
        torch.testing.assert_close(torch.load(folder / f"{name}.pt"), want)
