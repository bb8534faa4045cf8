"""Each way to start a job gives, through both doors, the weights of one process."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from start import train

SCRIPT = Path(train.__file__)
EXAMPLE = Path(__file__).parents[2] / "examples/train.sbatch"
DOORS = ["horovod", "backend"]
AWAIT = " && while squeue -h | grep -q .; do sleep 0.2; done"  # `sbatch --wait` sleeps up to 32 s
# $TRAIN is the script with its arguments. Open MPI leaves PATH behind, and so needs $PYTHON.
LINES = {
    "addresses": (3, "horovodrun -np 3 -H10.77.0.1:1,10.77.0.2:1,10.77.0.3:1 -p 12345 python $TRAIN"),
    "hosts in sbatch": (
        2,
        "HOSTS=node2:1,node3:1 sbatch -o log -w node2,node3 -n2 --wrap "
        "'horovodrun -np $SLURM_NTASKS -H $HOSTS --gloo --network-interface ib0 python -u $TRAIN'" + AWAIT,
    ),
    "hostfile": (
        2,
        "printf 'node2 slots=1\\nnode3 slots=1\\n' >hosts; horovodrun -np 2 --hostfile hosts python $TRAIN",
    ),
    "allocation": (3, "salloc -N2 -n3 rondel run python $TRAIN"),
    "Open MPI": (4, "mpirun -np 4 -H node1:2,node2:2 $PYTHON $TRAIN"),
    "MPICH": (2, "mpiexec.hydra -np 2 -hosts node1,node2 python $TRAIN"),
    "torchrun": (2, "srun -N2 torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29400 $TRAIN"),
}


def check(folder, doors, size):
    names = sorted(path.stem for path in folder.glob("*.pt"))
    assert names == sorted(f"{door}-{rank}" for door in doors for rank in range(size))
    want = train.one_process()
    for name in names:
        torch.testing.assert_close(torch.load(folder / f"{name}.pt"), want)


@pytest.mark.parametrize("name", LINES)
def test_the_line_gives_the_weights_of_one_process(cluster, tmp_path, name):
    size, line = LINES[name]
    if line.startswith("mpi") and not shutil.which(line.split()[0]):
        pytest.skip(f"{name} is not installed")
    doors = DOORS[:: (-1) ** list(LINES).index(name)]  # each door is sometimes the first
    env = {"TRAIN": f"{SCRIPT} {tmp_path} {' '.join(doors)}", "PYTHON": sys.executable}
    done = cluster.run("node1", "sh", "-c", line, cwd=tmp_path, env=env, timeout=200)
    output = done.stdout + done.stderr + "".join(path.read_text() for path in tmp_path.glob("log"))
    assert done.returncode == 0, output
    assert f"rondel: {size} ranks on {3 if name == 'addresses' else 2} hosts" in output
    check(tmp_path, DOORS, size)
    assert cluster.leftovers() == []


def test_srun_in_the_example_batch_file_gives_the_weights_of_one_process(cluster, tmp_path):
    (tmp_path / "train.py").symlink_to(SCRIPT)
    smaller = ["--ntasks-per-node=1", "--cpus-per-task=1"]
    submit = ["sh", "-c", f'sbatch "$@"{AWAIT}', "sh", *smaller, EXAMPLE, tmp_path, *DOORS]
    cluster.run("node1", *submit, cwd=tmp_path, timeout=200, check=True)
    (log,) = tmp_path.glob("train-*.out")
    assert "rondel: 2 ranks on 2 hosts" in log.read_text() and "srun: error" not in log.read_text()
    check(tmp_path, DOORS, 2)
    assert EXAMPLE.read_text() in (EXAMPLE.parents[1] / "docs/slurm.md").read_text()


def test_mp_spawn_gives_the_weights_of_one_process(tmp_path):
    subprocess.run([sys.executable, SCRIPT, tmp_path, "spawn"], check=True, timeout=200)
    check(tmp_path, ["backend"], 2)
