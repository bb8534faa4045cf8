"""Whole jobs that choose an engine, or end badly on one."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

START = """
import os, sys, time, torch
import horovod.torch as hvd
from rondel.runtime import job
def total():
    return int(hvd.allreduce(torch.ones(1 << 18), op=hvd.Sum)[-1])
def tell(*words):
    os.write(1, f"{words}\\n".encode())
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(START + textwrap.dedent(text))
        return [sys.executable, str(tmp_path / "script.py")]

    return write


@pytest.fixture
def mpirun(cluster, tmp_path):
    """Runs two ranks on two hosts under a launcher, with mpi4py on a library."""
    pytest.importorskip("mpi4py")

    def run(launcher, library, command, **env):
        found = {"Open MPI": shutil.which("mpirun.openmpi"), "MPICH": shutil.which("mpiexec.hydra")}
        if missing := [name for name in (launcher, library) if not found[name]]:
            pytest.skip(f"{missing[0]} is not installed")
        if library == "MPICH":
            home = Path(found[library]).resolve().parents[1]
            file, *_ = [*home.glob("lib/libmpi.so.12"), *home.glob("lib/*/libmpich.so.12")]
            (tmp_path / "libmpi.so.12").symlink_to(file)  # the name that mpi4py's wheel asks for
            env |= {"LD_LIBRARY_PATH": f"{tmp_path}:{file.parent}", "MPI4PY_MPIABI": "mpich"}
        else:
            env["MPI4PY_MPIABI"] = "openmpi"
        settings = [f"{name}={value}" for name, value in env.items()]
        line = [found[launcher], "-np", "2", "-host", "node1,node2", "env", *settings, *command]
        done = cluster.run("node1", *line, timeout=100)
        print(done.stdout, done.stderr)
        return done

    return run


@pytest.mark.parametrize(("size", "late"), [(2, "swap(zeros, None)"), (3, "broadcast(zeros, 1)")])
def test_a_gloo_call_that_is_given_up_touches_nothing_and_holds_nothing_up(python, script, size, late):
    _, path = script(f"""
        for again in (True, False):
            hvd.init()
            total()
            tensor, current = torch.ones(1 << 22), job.current
            call = current.group().call("test", None)
            (link,) = current.routes.gloo._links.values()
            def perform(_):
                if hvd.rank() != 1:
                    return current.group().transport(tensor.device).broadcast([tensor], 1)
                time.sleep(0.3)
                current.engine.fail(1, "is stuck.")
                current.info.store.get(["given up"], 60)
                zeros = torch.zeros(4 << 20, dtype=torch.uint8)
                link.{late}()
            call.perform = perform
            try:
                current.engine.run(call)
            except hvd.HorovodInternalError as error:
                current.info.store.set("given up", True)
                time.sleep(0.3)
                tell("is stuck" in str(error), bool((tensor == 1).all()))
            if again:
                hvd.shutdown()
    """)
    unhurried = [word for word in python if word != "--hasty"]  # Python's last clearing up must not hang
    line = [sys.executable, "-m", "rondel", "run", "-np", str(size), *unhurried, path]
    env = {**os.environ, "RONDEL_TRANSPORT": "gloo"}
    done = subprocess.run(line, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and done.stdout.count("[0]<stdout>:(True, True)") == 2, done


@pytest.mark.parametrize("mpi", ["Open MPI", "MPICH"])
def test_mpi_is_chosen_and_serves_beside_workers_and_the_scripts_own_calls(mpirun, script, mpi):
    command = script("""
        hvd.init()
        with torch.inference_mode():  # MPI's buffers are made here, and used again outside
            total()
        hvd.broadcast_(data := torch.full((1 << 18,), 1 + hvd.rank()), 1)
        loader = torch.utils.data.DataLoader([data] * 2, num_workers=1, multiprocessing_context="fork")
        loaded = sum(total() * int(batch.min()) for batch in loader)
        hvd.shutdown()
        from mpi4py import MPI
        hvd.init()
        tell(job.current.routes.name, loaded, MPI.COMM_WORLD.allreduce(1), total())
    """)
    done = mpirun(mpi, mpi, command)
    assert done.returncode == 0 and done.stdout.count("('MPI', 8, 2, 2)") == 2, done
    assert "2 hosts, transport MPI" in done.stderr


@pytest.mark.parametrize(("mpi", "first"), [("Open MPI", ""), ("MPICH", "from mpi4py import MPI")])
def test_a_rank_that_raises_does_not_wait_in_mpi_finalize(cluster, mpirun, script, mpi, first):
    command = script(f"""
        {first}
        hvd.init()
        tell(job.current.routes.name, total())
        hvd.barrier()
        time.sleep(600) if hvd.rank() == 0 else 1 / 0
    """)
    done = mpirun(mpi, mpi, command, **({"UCX_NET_DEVICES": "eno1,enp5s0"} if first else {}))
    assert done.returncode and "('MPI', 2)" in done.stdout and "ZeroDivisionError" in done.stderr, done
    assert cluster.leftovers() == []


def test_a_rank_that_exits_with_a_status_ends_the_job_at_the_others_next_call(cluster, mpirun, script):
    command = script("""
        hvd.init()
        tell(job.current.routes.name, total())
        sys.exit(3) if hvd.rank() else total()
    """)
    done = mpirun("Open MPI", "Open MPI", command)
    assert done.returncode and "('MPI', 2)" in done.stdout and "rank 1 (node2) has left" in done.stderr, done
    assert cluster.leftovers() == []


def test_an_mpi4py_for_another_launcher_gives_way_to_gloo_unless_mpi_is_demanded(mpirun, script):
    command = script("""
        hvd.init()
        tell(job.current.routes.name, total())
        hvd.shutdown()
        os.environ["RONDEL_TRANSPORT"] = "mpi"
        try:
            hvd.init()
        except ValueError as error:
            tell(str(error))
    """)
    done = mpirun("MPICH", "Open MPI", command)
    assert done.returncode == 0 and done.stdout.count("('Gloo', 2)") == 2, done
    assert "not MPI. ranks 0-1: mpi4py uses Open MPI" in done.stderr
    assert done.stdout.count("RONDEL_TRANSPORT=mpi cannot be met") == 2
