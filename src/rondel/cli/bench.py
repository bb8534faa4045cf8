"""`rondel bench`: time collectives beside Gloo and MPI, as one rank of a job."""

import argparse
import json
import os
from pathlib import Path

from rondel.bench import display, options
from rondel.bench.timing import WrongResult
from rondel.errors import HorovodInternalError, StartError
from rondel.text.messages import say, stdout_to_stderr


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rondel bench",
        description="Time collectives of float32 tensors beside Gloo, MPI or NCCL, and check the results. "
        "Start it as you start a training script: `rondel run -np 2 rondel bench`, `srun rondel bench`, "
        "`torchrun --nproc-per-node 2 -m rondel bench`, or `mpirun -np 2 rondel bench`, which adds MPI. "
        "Sizes and bandwidths are those of nccl-tests.",
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object; `rondel run --no-prefix` keeps it clean")
    add("--plot", type=options.picture, metavar="FILE", help="have rank 0 draw a .png, .svg or .pdf")
    add(
        "--sizes",
        type=options.sizes,
        default=options.SIZES,
        metavar="LIST",
        help="bytes of the whole array (default: %(default)s)",
    )
    add(
        "--collectives",
        type=options.kinds,
        default=options.KINDS,
        metavar="LIST",
        help=f"some of {', '.join(options.KINDS)}, joined by commas (default: all)",
    )
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the tensors are (default: cpu)")
    add("--rounds", type=options.count, default=5, metavar="N", help="timings of each library (default: 5)")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    try:
        with stdout_to_stderr():
            report = _measure(args)
    except (WrongResult, StartError, HorovodInternalError) as error:
        say(str(error))
        return 1
    if not report:
        return 0
    if args.json:
        print(json.dumps(report))
    else:
        print(display.heading(report), display.bandwidth_tables(report), sep="\n")
    if args.plot and report["collectives"]:
        try:
            Path(args.plot).parent.mkdir(parents=True, exist_ok=True)
            display.plot(report, args.plot)
        except OSError as error:
            say(f"could not write the plot: {error}")
            return 1
    return 0


def _measure(args: argparse.Namespace) -> display.Report | None:
    """The report, on rank 0."""
    os.environ.pop("RONDEL_ADOPT", None)  # before torch loads, or "Gloo" would be rondel too
    from rondel.bench.runner import Runner

    runner = Runner(args.rounds, args.device)
    if runner.size == 1:
        say("one rank alone sends nothing. Use a launcher, as in `rondel run -np 2 rondel bench`.")
    for kind in args.collectives:
        if kind != "send/recv" or runner.size > 1:
            runner.measure(kind, args.sizes)
    runner.close()
    return None if runner.rank else runner.report
