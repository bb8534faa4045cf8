"""The command line of `rondel doctor`."""

import argparse
import json
import sys
from collections.abc import Sequence

from rondel.bootstrap import placement
from rondel.doctor import printing
from rondel.doctor.report import collect, for_failed_start
from rondel.text.messages import say, stdout_to_stderr


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rondel doctor",
        description="Show each host's versions, cores, GPUs and networks, measure the links between hosts, "
        "and give a fix for each problem. Start it as you start training: `srun rondel doctor`, `mpirun ... "
        "rondel doctor`, `rondel run -H a,b rondel doctor`, or `torchrun ... -m rondel doctor`. "
        "The exit status is 1 if it finds a fault.",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object; `rondel run --no-prefix` keeps it clean"
    )
    options = parser.parse_args(argv)
    place = placement.Placement("unknown", 0, 1)
    try:
        place = placement.launched()
        with stdout_to_stderr():
            report = collect()
    except ValueError as error:  # a bad setting, or a start that failed
        if place.rank:
            say(str(error))
            return 1
        report = for_failed_start(place, error)
    if report is None:  # success, since a launcher that sees a failure may end rank 0 before it has printed
        return 0
    sys.stdout.write((json.dumps(report) if options.json else "\n".join(printing.lines(report))) + "\n")
    sys.stdout.flush()
    return 0 if report["ok"] else 1
