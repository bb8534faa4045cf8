"""rondel on two ranks beside Open MPI, Gloo and Horovod: tables, ratios and a plot.

Exits with 1 if a result is wrong.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import real_horovod
import results
from rondel.bench import display, options

HERE = Path(__file__).parent
PARTS = ("allreduce", "collectives", "training", "memory")
RANKS = 2


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=PARTS, help="what to measure")
    add("--horovod", metavar="FOLDER", help="an environment with real Horovod and mpi4py")
    add("--sizes", type=options.sizes, default=options.SIZES, help="for allreduce; the largest for memory")
    add("--other-sizes", type=options.sizes, default="1MiB,100MB", help="for the other collectives")
    add("--models", nargs="+", metavar="NAME", help="some of those in models.py, in place of all")
    add("--rounds", type=options.count, default=5, help="turns for each library")
    add("--steps", type=options.count, default=20_000, help="over which memory must stay flat")
    add("--plot", type=options.picture, default=str(HERE.parent / "build/bench.png"), help="where to draw")
    add("--json", type=Path, metavar="FILE", help="where to save the figures")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(PARTS)}.")
    if args.models:
        from models import TASKS

        if unknown := set(args.models) - set(TASKS):
            parser.error(f"{min(unknown)!r} is not one of {', '.join(TASKS)}.")
    return args


def launcher():
    """Each rank is bound to a core, if there are enough. Returns the command, and why it lacks MPI."""
    ours = [sys.executable, "-m", "rondel", "run", "-np", str(RANKS)]
    if not shutil.which("mpirun") or not find_spec("mpi4py"):
        return ours, "install Open MPI and mpi4py to include it"
    if not re.search(
        "Open ?(MPI|RTE)", subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    ):
        return ours, "the mpirun on PATH is not Open MPI's"
    if len(os.sched_getaffinity(0)) < RANKS:
        return ours, "it needs a core for each rank"
    return ["mpirun", "--allow-run-as-root", "--bind-to", "core", "-np", str(RANKS)], None


def measure(args, folder):
    command, no_mpi = launcher()
    with real_horovod.running(args.horovod, folder, RANKS) as no_horovod:
        plan = vars(args) | {"horovod": not no_horovod, "cores": list(os.sched_getaffinity(0))}
        (folder / "plan.json").write_text(json.dumps(plan, default=str))
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        if subprocess.run([*command, sys.executable, HERE / "rank.py", folder], env=env).returncode:
            sys.exit("The benchmark failed. Its cause is shown above.")
    report = json.loads((folder / "report.json").read_text())
    report["absent"] |= {name: why for name, why in (("MPI", no_mpi), ("Horovod", no_horovod)) if why}
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return report | {"cpu": cpu[1] if cpu else platform.machine()}


def main():
    args = arguments()
    print(f"Measuring {', '.join(args.parts)}. All parts take about two minutes.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="rondel-bench-", dir="/tmp") as folder:  # short, for sockets
        report = measure(args, Path(folder))
    print(f"{report['cpu']}; {display.heading(report)}", *results.tables(report), sep="\n")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(report, indent=1))
    if results.allreduces(report) or report["training"]:
        Path(args.plot).parent.mkdir(parents=True, exist_ok=True)
        results.plot(report, args.plot)
        print(f"\nThe plot is in {args.plot}.")


if __name__ == "__main__":
    main()
