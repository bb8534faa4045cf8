"""The `horovodrun` command."""

import sys

import horovod
from rondel.cli.run import main

__all__ = ["run_commandline"]


def run_commandline() -> None:
    sys.exit(main(sys.argv[1:], horovod.__version__))


if __name__ == "__main__":
    run_commandline()
