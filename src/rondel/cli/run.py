"""`rondel run`, which is also `horovodrun`."""

import argparse
from collections.abc import Sequence

from rondel.launch.job import Job
from rondel.launch.supervisor import Supervisor


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("-np", "--num-proc", type=int, required=True)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)
    return Supervisor(Job(options.command, ["localhost"] * options.num_proc)).run().status
