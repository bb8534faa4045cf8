"""Installs the package as users do, into a new environment that borrows only the dependencies."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import gc
gc.disable()  # collections take a third of the time that torch needs to load
import torch, horovod.torch as hvd, rondel
for _ in range(2):
    hvd.init()
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    (weight * (1 + hvd.rank())).backward()
    optimizer.step()
    hvd.shutdown()
print(weight.item(), rondel.__file__)
gc.freeze()
"""


def install_and_train(folder, what, **env):
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-cache-dir", what]
    subprocess.run(pip, env={**os.environ, **env}, check=True)
    (site,) = folder.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (site / "rondel/py.typed").exists()
    command = [folder / "env/bin/horovodrun", "-np", "2", python, "-c", SCRIPT]
    job = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert job.returncode == 0 and job.stdout.count(f"-1.5 {site}") == 2, job.stdout + job.stderr
    return job.stderr, site


def test_the_wheel_of_the_sdist_runs_natively_without_linking_torch(tmp_path):
    quick = "-Ccmake.build-type=None"  # `make venv` has built the optimised core, which takes much longer
    subprocess.run([sys.executable, "-m", "build", quick, "--outdir", tmp_path, ROOT], check=True)
    said, site = install_and_train(tmp_path, *tmp_path.glob("*.whl"))
    assert "transport shared memory" in said
    modules = sorted(site.glob("rondel/**/*.so"))
    assert [module.name.partition(".")[0] for module in modules] == ["_core", "_layers"]
    libraries = subprocess.check_output(["ldd", *modules], text=True)
    assert "libc.so" in libraries and "libtorch" not in libraries and "libc10" not in libraries


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_a_git_url_installs_without_a_compiler_and_says_so_once(tmp_path):
    said, _ = install_and_train(tmp_path, f"git+{ROOT.as_uri()}", CXX="/nonexistent", CC="/nonexistent")
    assert "transport Gloo" in said and said.count("without a C++ compiler") == 1
