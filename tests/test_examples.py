import functools
import gzip
import http.server
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/fashion_mnist.py"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def accuracy(command, dataset):
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # threads that spin are slow beside other tests
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert job.returncode == 0 and f"Training on {dataset}" in job.stdout, job.stdout + job.stderr
    assert "100%|" in job.stderr
    right, total = re.findall(r"Test accuracy: (\d+)/(\d+)", job.stdout)[-1]
    return int(right), int(total)


def test_the_demo_runs_alone_on_digits_when_nothing_can_be_downloaded(tmp_path):
    command = [sys.executable, EXAMPLE, "--data-dir", tmp_path, "--source", (tmp_path / "none").as_uri()]
    right, total = accuracy(command, "scikit-learn's digits")
    assert total == 297 and right > 220


@pytest.mark.skipif(not DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_demo_downloads_its_data_and_counts_each_test_image_once(python, tmp_path):
    for path in DEBIAN.glob("*.gz"):  # the first 3001 items of each file
        with gzip.open(path) as file:
            data = file.read(16 + 3001 * 784 if "images" in path.name else 8 + 3001)
        cut = data[:4] + (3001).to_bytes(4, "big") + data[8:]
        (tmp_path / path.name).write_bytes(gzip.compress(cut, 1))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = ["--data-dir", tmp_path / "cache", "--source", f"http://127.0.0.1:{server.server_port}"]
        run = [sys.executable, "-m", "rondel", "run", "-np", "2", *python, EXAMPLE, "--fp16-allreduce"]
        right, total = accuracy([*run, *options], "Fashion-MNIST")
        server.shutdown()
    assert total == 3001 and right > 2100
