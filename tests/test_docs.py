import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tfrecord import TFRecordWriter

from ranks import local

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def code(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_every_relative_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)(\S+?)\)", page.read_text())]
    assert len(links) > 40
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name}: {link}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], link
    assert {f"docs/{page.name}" for page in PAGES[2:]} <= {link for page, link in links if page == PAGES[0]}


def test_the_make_targets_in_the_docs_exist():
    targets = {
        target for page in PAGES for target in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.M)
    }
    assert {"demo", "test"} <= targets
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("command", ["run", "bench", "doctor", "status", "index"])
def test_each_command_has_help(command):
    text = subprocess.check_output([sys.executable, "-m", "rondel", command, "--help"], text=True)
    assert text.startswith(f"usage: rondel {command}")


@pytest.fixture(scope="module")
def job(tmp_path_factory, python):
    """Two ranks, in a folder with the files that the pages speak of."""
    folder = tmp_path_factory.mktemp("docs")
    for name in ("features", "labels", "train", "idx/train"):
        (folder / name).mkdir(parents=True)
    np.save(folder / "features/0.npy", np.zeros((20, 8), np.float32))
    np.save(folder / "labels/0.npy", np.zeros(20, np.int64))
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "JPEG")
    writer = TFRecordWriter(str(folder / "train/0"))
    writer.write({"image/encoded": (picture.getvalue(), "byte"), "image/class/label": (1, "int")})
    writer.close()
    (folder / "idx/train/0").write_text(f"0 {(folder / 'train/0').stat().st_size}\n")
    with contextlib.closing(local(2, python=python)) as ranks:
        ranks.run(lambda: os.chdir(folder))
        yield ranks


def run_page(blocks):
    """With the names that the pages leave to the reader."""
    model = torch.nn.Linear(8, 2)
    names = {
        "torch": torch,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "x": torch.ones(4, 8),
        "dataset": torch.utils.data.TensorDataset(torch.ones(64, 8), torch.zeros(64, dtype=torch.int64)),
        "loss_function": torch.nn.functional.cross_entropy,
        "step": lambda x, y: model(x),
        "crop": torch.clone,
        "path": f"{os.getpid()}.pt",
    }
    for block in blocks:
        exec(block, names)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(job, page):
    if page.name == "launcher.md":  # it starts ranks of its own
        run_page(code(page))
    else:
        job.run(run_page, code(page))
