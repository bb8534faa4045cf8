"""The benchmarks check their results and report them whole. No test here depends on a time."""

import argparse
import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rondel.bench import display, options
from rondel.bench.timing import WrongResult, compare
from rondel.bench.workloads import Workload
from rondel.cli import main

RUN = Path(__file__).parents[2] / "benchmarks/run.py"


def run_command(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["bench", "--rounds", "1", *argv]) == 0
    return output.getvalue()


def test_the_report_has_each_collective_with_the_bandwidths_of_nccl_tests(ranks, tmp_path):
    plot = tmp_path / "new folder/plot.png"
    text, *others = ranks(3, "shm").run(run_command, "--json", "--sizes", "300000", "--plot", str(plot))
    report = json.loads(text)
    assert others == ["", ""] and plot.read_bytes().startswith(b"\x89PNG")
    assert (report["format"], report["ranks"], report["transport"]) == (1, 3, "shared memory")
    assert "mpirun" in report["absent"]["MPI"]
    recorded = json.loads(Path(__file__).with_name("report_v1.json").read_text())
    assert (
        recorded.keys() <= report.keys()
        and recorded["collectives"][0].keys() <= report["collectives"][0].keys()
    )
    factors = dict(zip(options.KINDS, [4 / 3, 1, 2 / 3, 2 / 3, 2 / 3, 1], strict=True))
    rows = report["collectives"]
    assert [(row["collective"], row["library"]) for row in rows] == [
        (kind, library) for kind in factors for library in ("rondel", "Gloo")
    ]
    for row in rows:
        assert row["algbw"] == pytest.approx(300000 / row["seconds"] / 1e9)
        assert row["busbw"] == pytest.approx(row["algbw"] * factors[row["collective"]])


def test_the_table_has_a_row_for_each_size_that_was_really_sent(ranks):
    text, _ = ranks(2, "shm").run(run_command, "--sizes", "4,8,64K", "--collectives", "all_gather")
    assert [line.split("|")[1].strip() for line in text.splitlines()[-2:]] == ["8 B", "64 KiB"]
    assert text.count("\n|") == 4 and "MPI is absent" in text and "Gloo µs" in text


def test_what_a_library_prints_does_not_spoil_the_json(monkeypatch, capfd):
    def measure(_):
        os.write(1, b"connected\n")
        return {"format": 1}

    monkeypatch.setattr("rondel.cli.bench._measure", measure)
    assert main(["bench", "--json"]) == 0
    os.write(1, b"after\n")
    assert capfd.readouterr() == ('{"format": 1}\nafter\n', "connected\n")


@pytest.mark.parametrize("kind", options.KINDS)
def test_a_library_that_does_nothing_is_caught(kind):
    timer = Workload(kind, 64, rank=1, ranks=2).timer("idle", lambda *_: lambda: None, lambda: None)
    with pytest.raises(WrongResult, match=f"idle gave rank 1 a wrong {kind}"):
        timer()


def test_libraries_take_turns_and_their_slowest_rank_and_quickest_way_count():
    order, other = [], {("a", 0): [9, 0, 0], ("b", 0): [0, 0, 0], ("b", 1): [0, 0, 0]}
    turns = {way: lambda way=way: order.append(way[0]) or [len(order)] for way in other}
    assert compare(turns, 3, lambda own: [own, other]) == {"a": 8, "b": 4}
    assert "".join(order) == "abb" + "bba" + "bab"


def test_sizes_are_read_as_people_write_them():
    assert options.sizes(" 100MB,4, 4 B,1.5k,64KiB,1M,") == [4, 1536, 65536, 1 << 20, 10**8]


@pytest.mark.parametrize(
    ("option", "value"),
    [("--sizes", size) for size in ("", "3", "-4", "5GiB", "4 bits", "1e9")]
    + [("--collectives", "scan"), ("--rounds", "0"), ("--plot", "plot.txt")],
)
def test_bad_options_are_named_before_anything_starts(option, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", f"{option}={value}"])
    assert f"argument {option}: " in (error := capsys.readouterr().err) and value in error


def test_make_bench_gives_the_ratio_to_every_peer_and_what_a_rank_costs(tmp_path):
    tiny = ["--sizes=64KiB", "--other-sizes=256KiB", "--rounds=1", "--steps=100", "--models", "MNIST CNN"]
    files = ["--plot", tmp_path / "plot.png", "--json", tmp_path / "report.json", "--horovod", tmp_path]
    done = subprocess.run([sys.executable, RUN, *tiny, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert "has no horovodrun" in report["absent"]["Horovod"]
    assert [row["library"] for row in report["training"]] == [
        "barrier only",
        "rondel hvd",
        "rondel",
        "Gloo",
    ]
    ratios, _, costs = done.stdout.partition("speed over its peers'")[2].partition("What a rank costs")
    rows = [[cell.strip() for cell in line.split("|")] for line in ratios.strip().splitlines()[2:]]
    means = {row[1]: float(row[2]) for row in rows}
    assert len(means) == (7 if "MPI" in report["absent"] else 10) and costs.count(" MB |") == 3
    step = {row["library"]: row["seconds"] for row in report["training"]}
    assert means["DDP on rondel over Gloo"] == pytest.approx(step["Gloo"] / step["rondel"], abs=0.006)
    assert (tmp_path / "plot.png").stat().st_size > 10_000


@pytest.mark.parametrize(("gpus", "libraries"), [("nccl", ["rondel", "NCCL"]), ("shared gpu", ["rondel"])])
def test_cuda_tensors_are_timed_beside_plain_nccl(ranks, gpus, libraries):
    text, *_ = ranks(3, gpus).run(run_command, "--json", "--device", "cuda", "--sizes", "600000")
    report = json.loads(text)
    assert (report["device"], len(report["gpus"]), "NCCL" in report["absent"]) == ("cuda", 3, gpus != "nccl")
    assert [row["library"] for row in report["collectives"]] == libraries * len(options.KINDS)
    assert f"float32 on {report['gpus'][0]}" in display.heading(report)
    assert "float32, medians" in display.heading(
        json.loads(Path(__file__).with_name("report_v1.json").read_text())
    )


def test_make_gpu_check_trains_a_resnet_50_in_all_three_ways(ranks):
    def body():
        script = runpy.run_path(str(RUN.with_name("gpu_step.py")))
        with torch.device("meta"):
            sizes = [each.numel() for each in script["resnet50"]().parameters()]
        tiny = argparse.Namespace(batch=2, pixels=64, width=1, steps=1, rounds=1)
        return len(sizes), sum(sizes), {name: agree for name, (_, agree) in script["measure"](tiny).items()}

    ways = dict.fromkeys(["DDP on NCCL", "DDP on rondel", "DistributedOptimizer"], True)
    assert ranks(3, "nccl").run(body) == [(161, 25_557_032, ways)] * 3
