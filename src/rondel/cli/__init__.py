"""The `rondel` command. A subcommand's module is imported only when it runs: some of them need torch."""

import importlib
import sys
from collections.abc import Sequence

import rondel

__all__ = ["main"]

_COMMANDS = {
    "run": "start a job on this machine, over ssh, or in a Slurm allocation",
    "bench": "time collectives beside Gloo and MPI",
    "doctor": "check the hosts and the network of a job",
    "status": "show what each rank of a running job is doing",
    "checkpoint": "list checkpoints, or export one for torch.load",
    "index": "write index files for TFRecord and tar shards",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in _COMMANDS:
        status: int = importlib.import_module(f"rondel.cli.{name}").main(rest)
        return status
    if name in ("-v", "--version"):
        print(rondel.__version__)
        return 0
    rows = "".join(f"  {command:12}{purpose}\n" for command, purpose in _COMMANDS.items())
    usage = f"usage: rondel COMMAND [options]\n\n{rows}\n`rondel COMMAND --help` lists the options."
    if name in ("-h", "--help"):
        print(usage)
        return 0
    print(f"rondel: {name!r} is not a command.\n{usage}" if name else usage, file=sys.stderr)
    return 2
