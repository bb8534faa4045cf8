"""What a rank spends on starting and committing does not grow with the job, nor its threads with its host."""

import json
import os
import shutil

import pytest

from rondel.system import machine

THREADS = """
import json, os, torch, horovod.torch as hvd
host, cores = os.environ["SLURMD_NODENAME"], int(os.environ["CORES"])
os.environ.pop("OMP_NUM_THREADS", None)
torch.set_num_threads(cores)  # torch's default, which the warm interpreter has lowered
if host == "node2":
    os.environ["OMP_NUM_THREADS"] = str(cores)
if host == "node3":
    torch.set_num_threads(cores + 1)
hvd.init()
threads = hvd.allgather_object(torch.get_num_threads())
if hvd.rank() == 0:
    print(json.dumps(threads))
"""

# node1 and node2 share the checkpoint directory, and node3 has its own.
COSTS = """
import json, os, socket, threading, time, torch, horovod.torch as hvd
from pathlib import Path
from rondel.elastic import checkpoint, rng
from rondel.net import wire

folder = Path("/var/tmp" if socket.gethostname() == "node3" else ".", os.environ["NAME"])
os.environ["RONDEL_CHECKPOINT_DIR"] = str(folder)
received, read, receive_ready = [], wire.Channel._read, wire.Channel.receive_ready

def count(data):
    if threading.current_thread().name in ("MainThread", "rondel-progress"):
        received.append(len(data))
    return data

wire.Channel._read = lambda channel: count(read(channel))
wire.Channel.receive_ready = lambda channel: [*map(count, receive_ready(channel))]
hvd.init()
costs = {"init": sum(received)}
torch.manual_seed(hvd.rank())

@hvd.elastic.run
def train(state):
    state.commit()
    received.clear()
    state.commit()
    costs["commit"] = sum(received)

train(hvd.elastic.TorchState(step=0))
costs["threads"] = min(time.sleep(0.02) or len(os.listdir("/proc/self/task")) for _ in range(10))  # some end
states = hvd.allgather_object(rng.get_state())
if hvd.local_rank() == 0:
    costs["saved"] = checkpoint.read(max(folder.glob("commit-*"))).random == states
everyone = hvd.allgather_object(costs)
if hvd.rank() == 0:
    print(json.dumps(everyone))
"""


def test_srun_without_cpu_flags_shares_out_the_threads_unless_the_user_has_chosen(cluster, warm, tmp_path):
    if (cores := sum(map(len, machine.numa_nodes()))) < 2 or machine.cpu_quota() < cores:
        pytest.skip("it takes two whole cores")
    (tmp_path / "train.py").write_text(THREADS)
    line = ["srun", "-N3", "--ntasks-per-node=2", *warm, "--hasty", tmp_path / "train.py"]
    done = cluster.run("node1", *line, env={"CORES": str(cores)}, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [cores // 2] * 2 + [cores] * 2 + [cores + 1] * 2
    assert f"2 ranks share {cores} cores, so each uses {cores // 2} thread" in done.stderr


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_threads_and_bytes_stay_flat_and_each_writer_has_all_random_states(cluster, warm, tmp_path, launcher):
    if not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    (tmp_path / "train.py").write_text(COSTS)

    def run(crowd):
        """node1 has `crowd` ranks, and the others two each."""
        hosts = ",".join(["node1"] * crowd + ["node2", "node3"] * 2)
        start = {
            "srun": ["srun", "--overcommit", f"-n{crowd + 4}", "--distribution=arbitrary", "-w", hosts],
            "mpirun": ["mpirun", "--bind-to", "none", "-x", "NAME", "-x", "RONDEL_TRANSPORT", "-H", hosts],
        }[launcher]
        env = {"NAME": os.urandom(4).hex(), "RONDEL_TRANSPORT": "shm"}
        done = cluster.run("node1", *start, *warm, "--hasty", "train.py", env=env, cwd=tmp_path, check=True)
        costs = json.loads(done.stdout.splitlines()[-1])
        assert [each["saved"] for each in costs if "saved" in each] == [True] * 3
        return max(each["threads"] for each in costs), costs[-1]

    (few_threads, few), (many_threads, many) = run(2), run(8)
    assert many_threads <= few_threads
    assert many["init"] < few["init"] + 100 and many["commit"] < few["commit"] + 100
